// MMA accumulators, which mma and wgmma lay out alike. A warp has 16 rows; lane l has rows l / 4 and l / 4 + 8, and of
// each eight columns the two from 2 * (l % 4).
#pragma once
#include "key_blocks.cuh"

namespace ok {

constexpr int sums_a_thread(int columns) { return columns / 2; }

// Accumulator e is in the thread's row 0 or 1, this many columns after its first.
constexpr int row_of(int e) { return e / 2 % 2; }
constexpr int column_of(int e) { return e / 4 * 8 + e % 2; }

// Its place among the thread's own columns.
constexpr int own_column_of(int e) { return e / 4 * 2 + e % 2; }

// Within the warp's block.
__forceinline__ int own_row(int row) { return threadIdx.x % 32 / 4 + 8 * row; }
__forceinline__ int own_first_column() { return threadIdx.x % 4 * 2; }

// Rounds accumulators to pairs, which is the A operand of the next product as it stands.
template <class T, int N> __forceinline__ void pack_fragment(unsigned (&pairs)[N / 2], const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

template <class T> __forceinline__ void store_pair(T* target, float low, float high) {
  if constexpr (is_same<T, float>) {
    *reinterpret_cast<float2*>(target) = {low, high};
  } else {
    *reinterpret_cast<unsigned*>(target) = pack_pair<T>(low, high);
  }
}

// A row's four lanes trade four packed pairs, so that each has 16 adjacent bytes. A second trade undoes it.
__forceinline__ void trade_pairs(unsigned (&words)[4]) {
  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int trade = 0; trade < 4; ++trade) {
    const int apart = 1 + trade / 2, low = trade % 2 * (3 - apart), high = low + apart;
    const unsigned got = __shfl_xor_sync(WHOLE_WARP, lane & apart ? words[low] : words[high], apart);
    words[low] = lane & apart ? got : words[low], words[high] = lane & apart ? words[high] : got;
  }
}

// Stores one of the thread's rows of pairs, if it `exists`, by a whole warp.
template <int COLUMNS, int N>
__forceinline__ void store_row(void* start, const unsigned (&pairs)[N], int row, bool exists) {
  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int first = 0; 8 * first < COLUMNS; first += 4) {
    unsigned words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = pairs[2 * (first + i) + row];
    trade_pairs(words);
    const uint4 run{words[0], words[1], words[2], words[3]};
    if (exists && 8 * (first + lane) < COLUMNS) __stcs(static_cast<uint4*>(start) + first + lane, run);
  }
}

template <int N> __forceinline__ void scale_rows(float (&values)[N], const float (&factor)[2]) {
#pragma unroll
  for (int e = 0; e < N; ++e) values[e] *= factor[row_of(e)];
}

// Sets to -inf the columns outside each row's span. Blocks away from the edges pay only the two votes.
template <int N>
__forceinline__ void hide_outside(float (&scores)[N], KeyBlock<2 * N> block, const KeyRange& upper,
                                  const KeyRange& lower) {
  const int own_column = block.first_key + own_first_column();
  const KeyRange both{max(upper.begin, lower.begin), min(upper.end, lower.end)};
  if (__any_sync(WHOLE_WARP, block.ends_after(both))) {
    const int end[2] = {upper.end - own_column, lower.end - own_column};
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = column_of(e) < end[row_of(e)] ? scores[e] : minus_infinity();
  }
  if (__any_sync(WHOLE_WARP, block.starts_before(both))) {
    const int begin[2] = {upper.begin - own_column, lower.begin - own_column};
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = column_of(e) >= begin[row_of(e)] ? scores[e] : minus_infinity();
  }
}

}  // namespace ok
