// A convolution in any format, and its exact epilogue. Constants: Elem, BiasElem, DstElem, LANES.
#pragma once
#include <oprkit/params.cuh>
#include <oprkit/quantize.cuh>
#include "pixels.cuh"

namespace ok {

enum Nonlinearity { IDENTITY, RELU, SIGMOID, H_SWISH };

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
  Pair pad;
  Pair stride;
  Pair dilation;
  float sum_scale;
  float z_scale;
  float dst_scale;
  int nonlinearity;
  bool stays_integer;
};

template <class T> struct SumOf { using Type = float; };
template <> struct SumOf<qint8_t> { using Type = int; };
using Sum = SumOf<Elem>::Type;
// A whole sum. One that is deep could overflow int32.
template <bool IS_DEEP> using WholeSum = Choose<IS_DEEP, long long, Sum>;

__forceinline__ int to_sum(qint8_t x) { return x; }
template <class T> __forceinline__ float to_sum(T x) { return to_float(x); }

template <class T> __forceinline__ T* at(const TensorRef& image, const Pixel& pixel, unsigned channel) {
  return element<T>(image, pixel.batch, channel / LANES, pixel.h, pixel.w, channel % LANES);
}

// The real value of one unit of a channel's integer sum.
__forceinline__ float unit_of(const ConvProblem& p, int channel, const StreamState& state) {
  if (!p.filter_scale.data) return p.sum_scale;
  const float factor = *element<float>(p.filter_scale, channel);
  if (factor > 0.f && !isinf(factor)) return __fmul_rn(p.sum_scale, factor);
  report(state, BAD_SCALE, channel);
  return not_a_number();
}

// As `naive` rounds it. NaN passes through.
__forceinline__ float activate(float x, int nonlinearity) {
  switch (nonlinearity) {
    case RELU: return x < 0.f ? 0.f : x;
    case H_SWISH: return __fmul_rn(__fmul_rn(x, fminf(fmaxf(__fadd_rn(x, 3.f), 0.f), 6.f)), 1.f / 6);
    case SIGMOID: return is_same<Elem, qint8_t> ? float(1. / (exp(-double(x)) + 1.)) : 1.f / (expf(-x) + 1.f);
    default: return x;
  }
}

// Adds the bias and z to one sum, and activates it. Each step is rounded by itself, as in `naive`.
// Integers are added in 64 bits: a quantiser gives a dead channel a bias at the very end of int32.
template <class Total, class Bias, class Dst>
__forceinline__ Dst finished(const ConvProblem& p, Total sum, Bias bias, Dst z, float unit, int nonlinearity) {
  if constexpr (is_same<Total, float>) {
    return from_float<Dst>(activate(sum + to_float(bias) + to_float(z), nonlinearity));
  } else if constexpr (is_same<Dst, float>) {
    return activate(__fadd_rn(__fadd_rn(__fmul_rn(sum, unit), bias), z), nonlinearity);
  } else if (is_same<Dst, qint32_t> && p.stays_integer) {
    const long long total = static_cast<long long>(sum) + bias + z, limit = 1ll << 31;
    return min(max(total, nonlinearity == RELU ? 0ll : -limit), limit - 1);
  } else {
    const float real = __fmul_rn(__ll2float_rn(static_cast<long long>(sum) + bias), unit);
    return quantize<Dst>(activate(__fadd_rn(real, __fmul_rn(z, p.z_scale)), nonlinearity), p.dst_scale);
  }
}

// The same for one element of dst, with its loads and its store.
template <class Total>
__forceinline__ void finish(const ConvProblem& p, Total sum, const Pixel& pixel, int channel, const StreamState& state) {
  const BiasElem bias = p.bias.data ? *at<BiasElem>(p.bias, pixel, channel) : BiasElem{};
  const DstElem z = p.z.data ? *at<DstElem>(p.z, pixel, channel) : DstElem{};
  const float unit = is_same<Total, float> ? 1.f : unit_of(p, channel, state);
  *at<DstElem>(p.dst, pixel, channel) = finished(p, sum, bias, z, unit, p.nonlinearity);
}

}  // namespace ok
