// A convolution in any format, and its exact epilogue. Constants: Elem, BiasElem, ZElem, DstElem, LANES.
#pragma once
#include <oprkit/params.cuh>
#include "../../toolkit/quantized.cuh"
#include "../pixels.cuh"

namespace ok {

enum Nonlinearity { IDENTITY, RELU, SIGMOID, H_SWISH, RELU6, SILU, GELU };

// For epilogue.cuh, which folds the scales into one.
struct Folding {
  float to_steps;  // of dst, from real values
  float z_factor;
  float z_origin;
  float zero;  // real 0 and 6 as dst stores them
  float six;
  float inner_low;  // the ends of the inner dtype, as ROUNDER plus its steps from real zero
  float inner_high;
  float inner_factor;
  int safe_bias;  // up to this size, a bias and any sum add up within int32
};

// Images are [batch, channel / LANES, height, width, channel % LANES].
struct ConvProblem {
  TensorRef src;
  TensorRef filter;  // [group, output, input / LANES, height, width, input % LANES], already flipped if need be
  TensorRef bias;
  TensorRef z;
  TensorRef dst;
  TensorRef filter_scale;
  long long pixels;  // of dst, over the batch
  int groups;
  int inputs;  // channels of one group, as are the outputs
  int outputs;
  Pair image;
  Pair taps;
  Pair result;
  Pair pad;  // at the top and on the left
  Pair stride;
  Pair dilation;
  int zero_point;    // of src
  unsigned padding;  // four bytes of real zero, as src stores it
  float sum_scale;
  Steps inner_steps;  // zeros, unless the sum and its bias are rounded before z is added
  Steps z_steps;
  Steps dst_steps;
  Folding folding;
  int nonlinearity;
  bool stays_integer;
};

constexpr bool IS_QUANTIZED = is_quantized_byte<Elem>;
using FilterElem = Choose<IS_QUANTIZED, qint8_t, Elem>;
using Sum = Choose<IS_QUANTIZED, int, float>;
// A whole sum. One that is deep could overflow int32.
template <bool IS_DEEP> using WholeSum = Choose<IS_DEEP, long long, Sum>;
// A bias, as the epilogues hold it.
using Bias = Choose<is_same<BiasElem, int>, int, float>;

__forceinline__ int widened(int x) { return x; }
__forceinline__ int widened(qint8_t x) { return x; }
__forceinline__ int widened(quint8_t x) { return x; }
template <class T> __forceinline__ float widened(T x) { return to_float(x); }

template <class T> __forceinline__ T* at(const TensorRef& image, const Pixel& pixel, unsigned channel) {
  return element<T>(image, pixel.batch, channel / LANES, pixel.h, pixel.w, channel % LANES);
}

// In units of the scale. Padding is 0.
__forceinline__ Sum read_src(const ConvProblem& p, const Elem* address, bool is_in_image) {
  return is_in_image ? widened(*address) - (IS_QUANTIZED ? p.zero_point : 0) : 0;
}

__forceinline__ Bias read_bias(const ConvProblem& p, const Pixel& pixel, int channel) {
  return p.bias.data ? widened(*at<BiasElem>(p.bias, pixel, channel)) : 0;
}

// The real value of one unit of a channel's sum.
__forceinline__ float unit_of(const ConvProblem& p, int channel, const StreamState& state) {
  if (!IS_QUANTIZED) return 1.f;
  if (!p.filter_scale.data) return p.sum_scale;
  const float factor = *element<float>(p.filter_scale, channel);
  if (factor > 0.f && !isinf(factor)) return __fmul_rn(p.sum_scale, factor);
  report(state, BAD_SCALE, channel);
  return not_a_number();
}

// As `naive` rounds it. NaN passes through.
__forceinline__ float activate(float x, int nonlinearity) {
  constexpr double ROOT_HALF = 0.70710678118654752;
  switch (nonlinearity) {
    case RELU: return max_or_nan(x, 0.f);
    case RELU6: return min_or_nan(max_or_nan(x, 0.f), 6.f);
    case H_SWISH: return __fmul_rn(__fmul_rn(x, fminf(fmaxf(__fadd_rn(x, 3.f), 0.f), 6.f)), 1.f / 6);
    case SIGMOID: return IS_QUANTIZED ? float(1. / (exp(-double(x)) + 1.)) : 1.f / (expf(-x) + 1.f);
    case SILU: return IS_QUANTIZED ? float(x / (exp(-double(x)) + 1.)) : x / (expf(-x) + 1.f);
    case GELU: return IS_QUANTIZED ? float(0.5 * x * erfc(-ROOT_HALF * x)) : 0.5f * x * erfcf(-float(ROOT_HALF) * x);
    default: return x;
  }
}

// Adds the biases and z to N channels' sums, and activates them. Each step is rounded by itself, as in `naive`.
// Integers are added in 64 bits: a quantiser gives a dead channel a bias at the very end of int32.
template <int N, class Total, class Dst = DstElem, class Z>
__forceinline__ Run<Dst, N> finished(const ConvProblem& p, const Total (&sums)[N], const Bias (&biases)[N],
                                     const float (&units)[N], const Run<Z, N>& z, int nonlinearity) {
  Run<Dst, N> run;
  if constexpr (is_same<Dst, qint32_t>) {
    if (p.stays_integer) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const long long total = static_cast<long long>(sums[e]) + biases[e] + z.get(e), limit = 1ll << 31;
        run.put(e, min(max(total, nonlinearity == RELU ? 0ll : -limit), limit - 1));
      }
      return run;
    }
  }
  float real[N];
#pragma unroll
  for (int e = 0; e < N; ++e) {
    if constexpr (is_same<Bias, float>) {
      real[e] = __fadd_rn(IS_QUANTIZED ? __fmul_rn(sums[e], units[e]) : sums[e], biases[e]);
    } else {
      real[e] = __fmul_rn(__ll2float_rn(static_cast<long long>(sums[e]) + biases[e]), units[e]);
    }
  }
  if (is_quantized_byte<Dst> && p.inner_steps.scale != 0.f) {
    Run<qint8_t, N> inner;
    inner.set(real, p.inner_steps);
#pragma unroll
    for (int e = 0; e < N; ++e) real[e] = inner.real(e, p.inner_steps);
  }
#pragma unroll
  for (int e = 0; e < N; ++e) real[e] = activate(__fadd_rn(real[e], z.real(e, p.z_steps)), nonlinearity);
  run.set(real, p.dst_steps);
  return run;
}

// The same for one element of dst, with its loads and its store.
template <class Total>
__forceinline__ void finish(const ConvProblem& p, Total sum, const Pixel& pixel, int channel,
                            const StreamState& state) {
  using One = Run<ZElem, 1>;
  const One z = p.z.data ? One::from(at<ZElem>(p.z, pixel, channel)) : One{};
  finished<1, Total>(p, {sum}, {read_bias(p, pixel, channel)}, {unit_of(p, channel, state)}, z, p.nonlinearity)
      .store(at<DstElem>(p.dst, pixel, channel));
}

}  // namespace ok
