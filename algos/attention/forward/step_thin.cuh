// A tile of at most 16 rows, on mma. Each computing warp takes 16 keys of every block, and widens quantised ones in its
// registers, so they pass through shared memory only once. The warps' results are merged at the tile's end.
#pragma once
#include "../shared/partials.cuh"
#include "step_operands.cuh"

namespace ok {

constexpr int THIN_KEYS = 16, THIN_WARPS = BLOCK_KEYS / THIN_KEYS;

// sum[16 x 16] += q * keysᵀ
__forceinline__ void add_thin_scores(float (&scores)[8], const unsigned (&queries)[KEY_BYTES / 8], KeyBuffer& keys,
                                     int first_key) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int byte = 0; byte < HEAD_SIZE * bytes_of<Stored>; byte += 32) {
    unsigned words[4];
    load_matrices(words, keys.at(first_key + lane % 8 + lane / 16 * 8, byte + (lane & 8) * 2));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (IS_QUANTIZED) {
        const uint2 wide = widen_in_order<KeyOperand>(words[i], Bytes{});
        mma<KeyOperand>(scores + i / 2 * 4, queries + byte / 4 + i % 2 * 4, wide.x, wide.y);
      } else if (i % 2 == 0) {
        mma<Elem>(scores + 2 * i, queries + byte / 8, words[i], words[i + 1]);
      }
    }
  }
}

// `scales` are those of the warp's keys.
__forceinline__ void add_thin_values(float (&context)[CONTEXT_SUMS], const unsigned (&weights)[4], ValueBuffer& values,
                                     int first_key, const float* scales) {
  const int lane = threadIdx.x % 32;
  float own[4] = {};
#pragma unroll
  for (int i = 0; VALUE_SCALES == BY_TOKEN && i < 4; ++i) own[i] = scales[own_first_column() + i / 2 * 8 + i % 2];
#pragma unroll
  for (int byte = 0; byte < VALUE_SIZE * bytes_of<Stored>; byte += 32) {
    unsigned words[4];
    load_matrices_transposed(words, values.at(first_key + lane % 16, byte + (lane & 16)));
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if constexpr (IS_QUANTIZED) {
        const WidePairs low = widen<float16_t>(words[i], Bytes{}), high = widen<float16_t>(words[i + 1], Bytes{});
        const auto add = [&](float* sums, unsigned first, unsigned second) {
          mma<ValueOperand>(sums, weights, scaled_values(first, own[0], own[1]), scaled_values(second, own[2], own[3]));
        };
        add(context + byte / 2 + 4 * i, low.even, high.even), add(context + byte / 2 + 4 * i + 4, low.odd, high.odd);
      } else {
        mma<Elem>(context + byte / 4 + 2 * i, weights, words[i], words[i + 1]);
      }
    }
  }
}

// Eight rows of each warp, some channels at a time. A warp then merges one of the rows.
struct ThinExchange {
  static constexpr int CHANNELS = 64;

  float2 softmaxes[THIN_WARPS][8];
  float sums[THIN_WARPS][8][CHANNELS + 8];

  __forceinline__ void write(int warp, const float (&context)[CONTEXT_SUMS], int row, int first_channel) {
#pragma unroll
    for (int channel = 0; channel < CHANNELS; channel += 16) {
      if (first_channel + channel >= VALUE_SIZE) break;
      const float* const own = context + (first_channel + channel) / 2 + 2 * row;
      float2* const pairs = reinterpret_cast<float2*>(&sums[warp][own_row(0)][channel]);
      // Of quantised values, one product has the even channels and the next the odd ones.
      const int lane = threadIdx.x % 4;
      pairs[IS_QUANTIZED ? 2 * lane : lane] = {own[0], own[IS_QUANTIZED ? 4 : 1]};
      pairs[IS_QUANTIZED ? 2 * lane + 1 : lane + 4] = {own[IS_QUANTIZED ? 1 : 4], own[5]};
    }
  }

  __forceinline__ float2 merge_softmaxes(int row, float (&factors)[THIN_WARPS]) const {
    float2 whole{minus_infinity(), 0.f};
#pragma unroll
    for (int warp = 0; warp < THIN_WARPS; ++warp) whole.x = fmaxf(whole.x, softmaxes[warp][row].x);
#pragma unroll
    for (int warp = 0; warp < THIN_WARPS; ++warp) {
      factors[warp] = shrink_factor(softmaxes[warp][row].x, whole.x);
      whole.y += factors[warp] * softmaxes[warp][row].y;
    }
    return whole;
  }

  // A lane's two channels.
  __forceinline__ float2 merge_sums(int row, const float (&factors)[THIN_WARPS]) const {
    float2 whole{0.f, 0.f};
#pragma unroll
    for (int warp = 0; warp < THIN_WARPS; ++warp) {
      const float2 term = reinterpret_cast<const float2*>(sums[warp][row])[threadIdx.x % 32];
      whole = {fmaf(factors[warp], term.x, whole.x), fmaf(factors[warp], term.y, whole.y)};
    }
    return whole;
  }
};

}  // namespace ok
