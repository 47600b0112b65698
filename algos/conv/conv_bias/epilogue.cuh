// From runs of adjacent channels' sums to dst, for the fast kernels.
// Constants: NONLINEARITY, HAS_Z, HAS_FULL_BIAS, HAS_INNER_STEPS; IS_EXACT, without which quantised scales are folded
// into one, and ties round to even; and DST_PIECE, the channels that are adjacent and aligned in both dst and z.
#pragma once
#include "problem.cuh"

namespace ok {

// A nonlinearity that commutes with scaling is applied to steps of dst, and the others to real values.
constexpr bool IN_STEPS = NONLINEARITY == IDENTITY || NONLINEARITY == RELU || NONLINEARITY == RELU6;

// With folded scales, a channel's value is (sum + bias) * scale + addend.
struct Factors {
  Bias bias;
  float scale;
  float addend;
};

// Floats this large are whole numbers, so adding it rounds.
constexpr float ROUNDER = 0x1.8p23f;

__forceinline__ float folded_scale(const ConvProblem& p, float unit) {
  return IS_EXACT ? unit : HAS_INNER_STEPS ? unit / p.inner_steps.scale : IN_STEPS ? unit / p.dst_steps.scale : unit;
}

__forceinline__ float folded_zero(const ConvProblem& p) {
  return HAS_INNER_STEPS ? ROUNDER : IN_STEPS ? p.folding.zero : 0.f;
}

// The bias is added as an integer, as it may cancel most of the sum, but only as much of it as cannot overflow.
__forceinline__ Factors read_factors(const ConvProblem& p, int channel, const StreamState& state) {
  const Bias whole = HAS_FULL_BIAS ? 0 : read_bias(p, {}, channel);
  const float scale = folded_scale(p, unit_of(p, channel, state));
  if (IS_EXACT || !IS_QUANTIZED) return {whole, scale};
  const int safe = min(max(int(whole), -p.folding.safe_bias), p.folding.safe_bias);
  return {Bias(safe), scale, whole == safe ? folded_zero(p) : fmaf(whole - safe, scale, folded_zero(p))};
}

// Only floats can bring a NaN, which then passes through.
__forceinline__ float activate_quickly(float x) {
  if (NONLINEARITY == SIGMOID || NONLINEARITY == SILU) {
    return __fdividef(NONLINEARITY == SILU ? x : 1.f, 1.f + fast_exp2(-LOG2_E * x));
  }
  return NONLINEARITY == GELU ? 0.5f * x * (1.f + erff(0.70710678f * x)) : activate(x, NONLINEARITY);
}

// From a run's sums with their biases, which if quantised are scaled and have their addends too.
template <int N, class Z, class Dst = DstElem>
__forceinline__ Run<Dst, N> finished_quickly(const ConvProblem& p, const float (&values)[N], const Run<Z, N>& z) {
  Run<Dst, N> run;
  if constexpr (is_quantized_byte<Dst>) {
    const Folding& folding = p.folding;
    int whole[N];
#pragma unroll
    for (int e = 0; e < N; ++e) {
      float x = values[e];
      if (HAS_INNER_STEPS) {
        x = fmaf(fminf(fmaxf(x, folding.inner_low), folding.inner_high) - ROUNDER, folding.inner_factor,
                 IN_STEPS ? folding.zero : 0.f);
      }
      if (HAS_Z) x = fmaf(unsigned_byte(z.bits[e / 4] ^ TO_UNSIGNED<Z>, e % 4, folding.z_origin), folding.z_factor, x);
      if (NONLINEARITY == RELU || NONLINEARITY == RELU6) x = fmaxf(x, folding.zero);
      if (NONLINEARITY == RELU6) x = fminf(x, folding.six);
      whole[e] = __float2int_rn(IN_STEPS ? x : fmaf(activate_quickly(x), folding.to_steps, folding.zero));
    }
    run.set(whole);
  } else {
    float real[N];
#pragma unroll
    for (int e = 0; e < N; ++e) real[e] = activate_quickly(HAS_Z ? values[e] + z.from_zero(e, 0) : values[e]);
    run.set(real, p.dst_steps);
  }
  return run;
}

// Either way.
template <int N>
__forceinline__ Run<DstElem, N> finish_run(const ConvProblem& p, const Sum (&sums)[N], const Factors (&factors)[N],
                                           const Run<ZElem, N>& z) {
  float values[N];
  Bias biases[N];
#pragma unroll
  for (int e = 0; e < N; ++e) {
    const auto [bias, scale, addend] = factors[e];
    biases[e] = bias, values[e] = !IS_QUANTIZED ? sums[e] + bias
                                  : IS_EXACT    ? scale
                                                : fmaf(sums[e] + bias, scale, addend);
  }
  if constexpr (IS_QUANTIZED && IS_EXACT) {
    return finished(p, sums, biases, values, z, NONLINEARITY);
  } else {
    return finished_quickly(p, values, z);
  }
}

__forceinline__ long long offset_of(const TensorRef& image, const Pixel& pixel) {
  return pixel.batch * image.stride[0] + pixel.h * image.stride[2] + pixel.w * image.stride[3];
}

constexpr int piece_of(int run) { return DST_PIECE < run ? DST_PIECE : run; }

// These three take the first `count` of N channels, at a pixel's offset.
template <int N> __forceinline__ Run<ZElem, N> load_z(const ConvProblem& p, long long pixel, int channel, int count) {
  Run<ZElem, N> z;
  if (HAS_Z) z.template load<piece_of(N)>([&](int e) { return at<ZElem>(p.z, {}, channel + e) + pixel; }, count);
  return z;
}

template <int N>
__forceinline__ void load_full_bias(Factors (&factors)[N], const ConvProblem& p, long long pixel, int channel,
                                    int count) {
#pragma unroll
  for (int e = 0; e < N * HAS_FULL_BIAS; ++e) {
    if (e < count) factors[e].bias = widened(at<BiasElem>(p.bias, {}, channel + e)[pixel]);
  }
}

template <int N>
__forceinline__ void store_dst(const Run<DstElem, N>& run, const ConvProblem& p, long long pixel, int channel,
                               int count) {
  run.template store<piece_of(N)>([&](int e) { return at<DstElem>(p.dst, {}, channel + e) + pixel; }, count);
}

}  // namespace ok
