// dq as float32 sums that tiles of keys add to, in any order.
//
// They are [batch, head, half, token, 64], so that a warp's 16 tokens are one bulk copy. A half of a head is 4 chunks
// of 16 channels. Quad q of a chunk has channels 2q, 2q + 1, 2q + 8 and 2q + 9, as accumulators do.
#pragma once
#include <oprkit/params.cuh>

namespace ok {

constexpr int DQ_CHUNKS = 8;

struct HalfRow {
  float4 quads[DQ_CHUNKS / 2][4];

  // Odd tokens swap their chunks in pairs, which keeps stores to shared memory free of bank conflicts.
  __forceinline__ float4* chunk(int index, int token) { return quads[index ^ token & 1]; }
};

struct DqSums {
  HalfRow* rows;  // null unless they are used
  int heads;
  int tokens;
};

__forceinline__ HalfRow* find_half_row(const DqSums& sums, int batch, int head, int half, int token) {
  return sums.rows + ((static_cast<long long>(batch) * sums.heads + head) * 2 + half) * sums.tokens + token;
}

}  // namespace ok
