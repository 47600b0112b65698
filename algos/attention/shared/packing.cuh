// Query heads that share their keys, packed into the rows of one tile.
//
// A strip is a warp's rows: 16 tokens of one head. The strips of a pack of heads are numbered by token and then by head,
// and a tile takes any run of them. So it spans few tokens, and loses little to a causal mask or to a short sequence.
#pragma once
#include <oprkit/divisor.cuh>
#include <oprkit/numeric.cuh>

namespace ok {

constexpr int STRIP_ROWS = 16;

struct Strip {
  int head;
  int first_query;
};

__forceinline__ int count_strips(int queries, int packed_heads) { return ceil_div(queries, STRIP_ROWS) * packed_heads; }

__forceinline__ Strip find_strip(int index, int first_head, const Divisor& packed_heads) {
  const auto [run, within] = divide(index, packed_heads);
  return {first_head + within, run * STRIP_ROWS};
}

}  // namespace ok
