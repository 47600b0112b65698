// A step's queries and quantised pages as 16-bit operands. Constants: QueryElem, Stored, KEY_SCALES, VALUE_SCALES.
//
// Quantised pages are multiplied as float16, to which they widen exactly, and in a quarter of the instructions that
// bfloat16 takes. Scales act in float32, on the scores and on the result. Only values with a scale a token are scaled
// as they widen.
#pragma once
#include <oprkit/widen.cuh>
#include "../shared/cache_scales.cuh"
#include "step_problem.cuh"
#include "wgmma_loop.cuh"

namespace ok {

constexpr bool IS_QUANTIZED = !is_same<Stored, Elem>;
using Bytes = Choose<IS_QUANTIZED, Stored, qint8_t>;  // so that code which is not run still compiles
using KeyOperand = Choose<IS_QUANTIZED, float16_t, Elem>;
using ValueOperand = Choose<VALUE_SCALES == BY_TOKEN, Elem, KeyOperand>;

__forceinline__ unsigned scaled_values(unsigned pair, float low, float high) {
  if (VALUE_SCALES != BY_TOKEN) return pair;
  const auto half = [](unsigned bits) { return to_float(float16_t{static_cast<unsigned short>(bits)}); };
  return pack_pair<ValueOperand>(half(pair) * low, half(pair >> 16) * high);
}

// A thread widens a row where it landed, from its end backwards. `finish` acts on each pair.
template <int ROW_BYTES, class Finish>
__forceinline__ void widen_in_place(SwizzledTile<BLOCK_KEYS, ROW_BYTES, SLAB_BYTES>& buffer, int row, Finish finish) {
  constexpr int WORDS = ROW_BYTES / 32, AT_ONCE = WORDS < 4 ? WORDS : 4;
  unsigned first = shared_address(buffer.at(row, 0));
  asm volatile("" : "+r"(first));  // or each word's address would keep a register
  const auto word_at = [&](int index) -> uint4& {
    const int byte = 16 * index;
    return *static_cast<uint4*>(
        __cvta_shared_to_generic((first ^ byte % SLAB_BYTES) + byte / SLAB_BYTES * sizeof(buffer.slabs[0])));
  };
  const auto wide = [&](unsigned low, unsigned high) {
    const uint2 a = widen_in_order<float16_t>(low, Bytes{}), b = widen_in_order<float16_t>(high, Bytes{});
    return uint4{finish(a.x), finish(a.y), finish(b.x), finish(b.y)};
  };
  uint4 narrow[AT_ONCE];
#pragma unroll
  for (int i = WORDS - 1; i >= WORDS - AT_ONCE; --i) narrow[i % AT_ONCE] = word_at(i);
#pragma unroll
  for (int i = WORDS - 1; i >= 0; --i) {
    const uint4 word = narrow[i % AT_ONCE];
    word_at(2 * i) = wide(word.x, word.y), word_at(2 * i + 1) = wide(word.z, word.w);
    if (i >= AT_ONCE) narrow[i % AT_ONCE] = word_at(i - AT_ONCE);
  }
}

// Null for padding.
__forceinline__ const QueryElem* find_query(const Step& step, const RowRun& rows, int row) {
  const auto [head, query] = find_row(step, rows, row);
  return query < rows.queries ? element<QueryElem>(step.problem.q, rows.batch, rows.query_start + query, head)
                              : nullptr;
}

template <class T> __forceinline__ uint4 read_eight_channels(const T* query, int channel) {
  if (!query || channel >= HEAD_SIZE) return {0, 0, 0, 0};
  if constexpr (is_half_float<T>) {
    return *reinterpret_cast<const uint4*>(query + channel);
  } else {
    const uint2 narrow = *reinterpret_cast<const uint2*>(query + channel);
    const uint2 low = widen_in_order<KeyOperand>(narrow.x, T{}), high = widen_in_order<KeyOperand>(narrow.y, T{});
    return {low.x, low.y, high.x, high.y};
  }
}

// From global memory, as the left operand of a product. With FOR_BYTES a lane has four adjacent channels of every 16,
// as it has of the keys.
template <bool FOR_BYTES> __forceinline__ void read_queries(unsigned (&pairs)[KEY_BYTES / 8], const WarpRows& rows) {
  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const QueryElem* const query = find_query(rows.step, rows.rows, rows.first + own_row(row));
#pragma unroll
    for (int first = 0; first < KEY_BYTES / 16; first += FOR_BYTES ? 2 : 4) {
      const uint4 eight = read_eight_channels(query, 8 * (first + (FOR_BYTES ? lane / 2 : lane)));
      unsigned* const own = pairs + 2 * first + row;
      if constexpr (FOR_BYTES) {
        own[0] = lane % 2 ? eight.z : eight.x, own[2] = lane % 2 ? eight.w : eight.y;
      } else {
        own[0] = eight.x, own[2] = eight.y, own[4] = eight.z, own[6] = eight.w;
      }
    }
  }
  // Only now, so that all the loads are in flight together.
#pragma unroll
  for (int first = 0; !FOR_BYTES && first < KEY_BYTES / 8; first += first % 2 ? 7 : 1) {
    unsigned words[4] = {pairs[first], pairs[first + 2], pairs[first + 4], pairs[first + 6]};
    trade_pairs(words);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[first + 2 * i] = words[i];
  }
}

constexpr bool NARROWS_QUERIES = is_same<QueryElem, bfloat16_t> && is_same<KeyOperand, float16_t>;

// Turns one of the thread's rows from bfloat16 to float16, and gives the power of two that it was divided by. Its
// largest channel lands just under the top of the range, so every channel down to 2^-31 of that is exact.
__forceinline__ float narrow_query(unsigned (&pairs)[KEY_BYTES / 8], int row) {
  unsigned sizes = 0;
#pragma unroll
  for (int i = row; i < KEY_BYTES / 8; i += 2) sizes = __vmaxu2(sizes, pairs[i] & 0x7fff7fffu);
  unsigned exponent = max(max(sizes >> 23, sizes >> 7 & 0xff), 15u);
#pragma unroll
  for (int apart = 1; apart < 4; apart *= 2) exponent = max(exponent, __shfl_xor_sync(WHOLE_WARP, exponent, apart));
  const float factor = __uint_as_float(268 - exponent << 23);
#pragma unroll
  for (int i = row; i < KEY_BYTES / 8; i += 2) {
    pairs[i] = pack_pair<float16_t>(__uint_as_float(pairs[i] << 16) * factor,
                                    __uint_as_float(pairs[i] & 0xffff0000u) * factor);
  }
  return __uint_as_float(exponent - 14 << 23);
}

}  // namespace ok
