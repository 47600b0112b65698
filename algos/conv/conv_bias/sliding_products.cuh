// A thread's weights in sliding.cuh, and its products.
// Constants: TAPS_H, TAPS_W, STRIDE_H, STRIDE_W, COLUMNS, CHANNELS, ON_TENSOR_CORES, and there WEIGHT_PIECE, the input
// channels of the filter that one load takes.
#pragma once
#include <oprkit/mma_int8.cuh>
#include "epilogue.cuh"

namespace ok {

// A thread reads CHANNELS channels under COLUMNS pixels of dst. On the tensor cores it writes half as many of twice as
// many.
constexpr int SPAN = (COLUMNS - 1) * STRIDE_W + TAPS_W;
constexpr int OUT_COLUMNS = ON_TENSOR_CORES ? 2 * COLUMNS : COLUMNS,
              OUT_CHANNELS = ON_TENSOR_CORES ? CHANNELS / 2 : CHANNELS;

// A thread's part of src or of dst, by its first pixel of dst.
struct Strip {
  Pixel first;
  int channel;
  bool exists;
};

using Channels = Run<Elem, CHANNELS>;
using Row = Channels[SPAN];
// A depthwise sum of bytes is so short that float32 holds it exactly, and floats multiply twice as fast.
using OpenSum = Choose<ON_TENSOR_CORES, Sum, float>;
using RowSums = OpenSum[OUT_COLUMNS][OUT_CHANNELS];

__forceinline__ Channels padding(const ConvProblem& p) {
  Channels run;
#pragma unroll
  for (int i = 0; i < Channels::WORDS * IS_QUANTIZED; ++i) run.bits[i] = p.padding;
  return run;
}

// What both kinds of product have. A sum starts as its bias where it can, which spares an addition.
class ChannelFactors {
 public:
  __forceinline__ OpenSum start(int e) const { return starts_[e]; }

  __forceinline__ Run<DstElem, OUT_CHANNELS> finish(const ConvProblem& p, const OpenSum (&sums)[OUT_CHANNELS],
                                                    const Run<ZElem, OUT_CHANNELS>& z, const Pixel& pixel, int channel,
                                                    int count) const {
    if constexpr (STARTS_AS_BIAS) {
      float values[OUT_CHANNELS];
#pragma unroll
      for (int e = 0; e < OUT_CHANNELS; ++e) {
        values[e] = IS_QUANTIZED ? fmaf(sums[e], factors_[e].scale, factors_[e].addend) : sums[e];
      }
      return finished_quickly(p, values, z);
    } else {
      Sum whole[OUT_CHANNELS];
      Factors factors[OUT_CHANNELS];
#pragma unroll
      for (int e = 0; e < OUT_CHANNELS; ++e) whole[e] = sums[e], factors[e] = factors_[e];
      load_full_bias(factors, p, offset_of(p.bias, pixel), channel, count);
      return finish_run(p, whole, factors, z);
    }
  }

 protected:
  __forceinline__ ChannelFactors(const ConvProblem& p, int channel, const StreamState& state) {
#pragma unroll
    for (int e = 0; e < OUT_CHANNELS; ++e) {
      factors_[e] = read_factors(p, min(channel + e, p.groups * p.outputs - 1), state);
      starts_[e] = STARTS_AS_BIAS ? factors_[e].bias : 0;
    }
  }

  OpenSum starts_[OUT_CHANNELS];

 private:
  static constexpr bool STARTS_AS_BIAS = !HAS_FULL_BIAS && !(IS_QUANTIZED && IS_EXACT);

  Factors factors_[OUT_CHANNELS];
};

// For one input channel a group.
template <class = void> class DepthwiseProducts : public ChannelFactors {
 public:
  __forceinline__ DepthwiseProducts(const ConvProblem& p, int channel, int, const StreamState& state)
      : ChannelFactors(p, channel, state) {
    const int first_group = channel / p.outputs;  // several channels are of a group each
#pragma unroll
    for (int e = 0; e < CHANNELS; ++e) {
      const FilterElem* const own = element<FilterElem>(p.filter, first_group + e, channel - first_group * p.outputs);
#pragma unroll
      for (int tap = 0; tap < TAPS_H * TAPS_W; ++tap) {
        weights_[tap][e] = to_float(own[tap / TAPS_W * p.filter.stride[3] + tap % TAPS_W * p.filter.stride[4]]);
      }
    }
  }

  // A row of src under row i of the taps.
  __forceinline__ void add(RowSums& sums, const ConvProblem& p, const Row& row, int i) const {
#pragma unroll
    for (int j = 0; j < TAPS_W; ++j) {
#pragma unroll
      for (int e = 0; e < COLUMNS * CHANNELS; ++e) {
        const int c = e / CHANNELS, k = e % CHANNELS;
        sums[c][k] = fmaf(row[c * STRIDE_W + j].from_zero(k, p.zero_point), weights_[i * TAPS_W + j][k], sums[c][k]);
      }
    }
  }

  __forceinline__ void mend(RowSums&, const ConvProblem&, const Strip&) const {}

 private:
  float weights_[TAPS_H * TAPS_W][CHANNELS];
};

// For groups with as many outputs as inputs, which divide a slab of 32 bytes. A block-diagonal matrix multiplies the
// slabs of eight pixels, as loads leave them: four lanes have one. In the result, eight lanes have two.
template <class T = Elem, class S = OpenSum> class GroupProducts : public ChannelFactors {
  static constexpr int TILES = ceil_div(OUT_CHANNELS, 2), IN_A_WORD = 4 / bytes_of<T>;

 public:
  __forceinline__ GroupProducts(const ConvProblem& p, int first_output, int first_input, const StreamState& state)
      : ChannelFactors(p, first_output, state) {
    static_assert(CHANNELS * sizeof(T) == 8);
    const int group = first_output >> __ffs(p.inputs) - 1, first = group * p.inputs;
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) {
      const unsigned input = first_input + i % 4 / 2 * IN_A_WORD - first;
      const FilterElem* const own =
          element<FilterElem>(p.filter, group, first_output + i / 4 * 2 + i % 2 - first, int(input));
#pragma unroll
      for (int tap = 0; tap < TAPS_H * TAPS_W; ++tap) {
        const FilterElem* const word = own + tap / TAPS_W * p.filter.stride[3] + tap % TAPS_W * p.filter.stride[4];
        Run<FilterElem, IN_A_WORD> run;
        run.template load<WEIGHT_PIECE>([&](int e) { return word + e * p.filter.stride[2]; },
                                        input < p.inputs && group < p.groups ? IN_A_WORD : 0);
        weights_[tap][i / 4][i % 4] = run.bits[0];
      }
    }
    if constexpr (is_quantized_byte<T>) subtract_zero_point(p);
  }

  __forceinline__ void add(S (&sums)[OUT_COLUMNS][OUT_CHANNELS], const ConvProblem&, const Row& row, int i) const {
#pragma unroll
    for (int j = 0; j < TAPS_W; ++j) {
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        add_tap(sums[c], sums[OUT_COLUMNS / 2 + c], row[c * STRIDE_W + j], i * TAPS_W + j);
      }
    }
  }

  // An infinity times another group's zeros is NaN. So a row with one is worked out again, each sum from its own group.
  __forceinline__ void mend(S (&sums)[OUT_COLUMNS][OUT_CHANNELS], const ConvProblem& p, const Strip& row) const {
    if constexpr (!is_quantized_byte<T>) {
      constexpr int COUNT = OUT_COLUMNS * OUT_CHANNELS;
      float all = 0.f;
#pragma unroll
      for (int e = 0; e < COUNT; ++e) all += sums[e / OUT_CHANNELS][e % OUT_CHANNELS];
      if (__builtin_expect(all == all || !row.exists, 1)) return;
#pragma unroll 1
      for (int k = 0; k < COUNT; ++k) {
        const float again =
            sum_directly(p, {row.first.batch, row.first.h, row.first.w + k / OUT_CHANNELS * p.dilation.w},
                         row.channel + k % OUT_CHANNELS);
#pragma unroll
        for (int e = 0; e < COUNT; ++e) {
          float& sum = sums[e / OUT_CHANNELS][e % OUT_CHANNELS];
          if (e == k && sum != sum) sum = start(e % OUT_CHANNELS) + again;
        }
      }
    }
  }

 private:
  __forceinline__ void add_tap(S (&left)[OUT_CHANNELS], S (&right)[OUT_CHANNELS], const Channels& pixel,
                               int tap) const {
#pragma unroll
    for (int tile = 0, e = 0; tile < TILES; ++tile, e += 2) {
      S sums[4] = {left[e], right[e], left[e + 1], right[e + 1]};
      if constexpr (is_quantized_byte<T>) {
        mma<qint8_t, T>(sums, weights_[tap][tile], pixel.bits[0], pixel.bits[Channels::WORDS - 1]);
      } else {
        mma<T>(sums, weights_[tap][tile], pixel.bits[0], pixel.bits[Channels::WORDS - 1]);
      }
      left[e] = sums[0], right[e] = sums[1], left[e + 1] = sums[2], right[e + 1] = sums[3];
    }
  }

  // What a window of real zeros sums to.
  __forceinline__ void subtract_zero_point(const ConvProblem& p) {
    S of_zeros[2][OUT_CHANNELS] = {};
#pragma unroll
    for (int tap = 0; tap < TAPS_H * TAPS_W; ++tap) add_tap(of_zeros[0], of_zeros[1], padding(p), tap);
#pragma unroll
    for (int e = 0; e < OUT_CHANNELS; ++e) starts_[e] -= of_zeros[0][e];
  }

  static __forceinline__ float sum_directly(const ConvProblem& p, const Pixel& pixel, int channel) {
    const int output = channel % p.inputs;
    float sum = 0.f;
#pragma unroll 1
    for (int term = 0; term < TAPS_H * TAPS_W * p.inputs; ++term) {
      const int i = term / TAPS_W % TAPS_H, j = term % TAPS_W, input = term / (TAPS_H * TAPS_W);
      const Pixel from{pixel.batch, pixel.h * STRIDE_H - p.pad.h + i * p.dilation.h,
                       pixel.w * STRIDE_W - p.pad.w + j * p.dilation.w};
      const float value =
          read_src(p, at<Elem>(p.src, from, channel - output + input), is_inside(p.image, from.h, from.w));
      sum = fmaf(value, to_float(*element<FilterElem>(p.filter, channel / p.inputs, output, input, i, j)), sum);
    }
    return sum;
  }

  unsigned weights_[TAPS_H * TAPS_W][TILES][4];
};

using Products = Choose<ON_TENSOR_CORES, GroupProducts<>, DepthwiseProducts<>>;

}  // namespace ok
