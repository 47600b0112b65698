// The parameters of split_kv.cuh, and the rows that one of its blocks computes.
#pragma once
#include "../shared/scaled_append.cuh"
#include "pieces.cuh"
#include "warp_attention.cuh"

namespace ok {

constexpr int THREADS = 32 * WARPS;

struct Step {
  CacheWindow window;
  NewTokens fresh;
  ScoreScaling scaling;
  Division division;
  Divisor page_size;  // zeros for a linear cache
  TensorRef sinks;
  TensorRef out;
  TensorRef lse;  // null if unwanted
  void* records;  // Record [piece, KV head, row]
  StreamState state;
  CacheScales scales;
  Positions positions;
  Draft draft;
};

// A block has BLOCK_HEADS of the KV heads, and the same rows of each.
struct BlockRows {
  const CacheWindow& window;

  static __forceinline__ int kv_head(int own_head) { return blockIdx.x * BLOCK_HEADS + own_head; }
  __forceinline__ int rows_a_head() const { return window.queries * window.group_size; }

  __forceinline__ RowRange range() const {
    const int first = blockIdx.y * BLOCK_ROWS;
    return {first, min(rows_a_head() - first, BLOCK_ROWS)};
  }

  __forceinline__ Row find(int own_head, int index) const {
    return find_row(window, kv_head(own_head), range().first + index);
  }

  // Calls visit(own head, index among the block's rows, part of the row) on the block's threads.
  template <int PARTS, class Visit> __forceinline__ void for_each_part(Visit visit) const {
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < range().count * BLOCK_HEADS * PARTS; item += THREADS) {
      visit(item / PARTS % BLOCK_HEADS, item / PARTS / BLOCK_HEADS, item % PARTS);
    }
  }
};

}  // namespace ok
