// Query heads that share their keys, packed into the rows of one tile.
//
// A strip is a warp's rows: 16 tokens of one head, or where sequences have very few queries, 16 heads of one token. The
// strips of a pack of heads are numbered by token and then by head, and a tile takes any run of them. So it spans few
// tokens, and loses little to a causal mask or to a short sequence.
#pragma once
#include <oprkit/divisor.cuh>
#include <oprkit/numeric.cuh>

namespace ok {

constexpr int STRIP_ROWS = 16;
constexpr int PAST_ALL_QUERIES = 1 << 29;

struct StripRow {
  int head;
  int query;
};

struct Strip {
  int head;
  int first_query;
  int heads_left = 0;  // of its pack, from `head` on, if its rows are heads

  __forceinline__ StripRow operator[](int row) const {
    if (!heads_left) return {head, first_query + row};
    return row < heads_left ? StripRow{head + row, first_query} : StripRow{head, PAST_ALL_QUERIES};
  }
};

struct Packing {
  Divisor heads;    // of a pack
  Divisor abreast;  // the strips that have the same tokens
  bool rows_are_heads;
};

__forceinline__ int count_strips(const Packing& packing, int queries) {
  return (packing.rows_are_heads ? queries : ceil_div(queries, STRIP_ROWS)) * packing.abreast.value;
}

__forceinline__ Strip find_strip(const Packing& packing, int index, int first_head) {
  const auto [run, within] = divide(index, packing.abreast);
  if (!packing.rows_are_heads) return {first_head + within, run * STRIP_ROWS};
  return {first_head + within * STRIP_ROWS, run, packing.heads.value - within * STRIP_ROWS};
}

// The rows of a tile. `batch` is negative if there is none.
struct TileRows {
  int batch;
  int first_head;  // of its pack
  int first_strip;
  int end_strip;
  int query_start;
  int queries;

  // `index` counts from the tile's first.
  __forceinline__ Strip strip(const Packing& packing, int index) const {
    Strip found = find_strip(packing, first_strip + index, first_head);
    if (first_strip + index >= end_strip) found.first_query = PAST_ALL_QUERIES;
    return found;
  }

  // Of the strips before `end`.
  __forceinline__ int last_query(const Packing& packing, int end) const {
    return find_strip(packing, min(first_strip + end, end_strip) - 1, 0).first_query +
           (packing.rows_are_heads ? 0 : STRIP_ROWS - 1);
  }
};

}  // namespace ok
