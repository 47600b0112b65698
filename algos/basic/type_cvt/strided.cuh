// dst = src in another dtype, on any layouts. Constants: those of elementwise.cuh, and SrcElem.
#include "../../toolkit/elementwise.cuh"

using namespace ok;

struct Params {
  Elements elements;
  TensorRef dst;
  TensorRef src;
  Steps dst_steps;
  Steps src_steps;
};

// In double, because a float does not hold every int32.
template <class Src, class Dst, int N>
__forceinline__ void convert_widely(const Params& p, const Run<Src, N>& src, Run<Dst, N>& dst) {
  float real[N];
  int whole[N];
#pragma unroll
  for (int e = 0; e < N; ++e) {
    double value = src.from_zero(e, p.src_steps.zero_point);
    if constexpr (is_same<Src, qint32_t>) value = src.get(e);
    real[e] = value *= p.src_steps.scale;
    whole[e] = __double2int_rz(round(value == value ? value / p.dst_steps.scale : 0.) + p.dst_steps.zero_point);
  }
  if constexpr (is_same<Dst, qint32_t> || is_quantized_byte<Dst>) {
    dst.set(whole);
  } else {
    dst.set(real, p.dst_steps);
  }
}

template <int N> __forceinline__ Run<DstElem, N> converted(const Params& p, const Run<SrcElem, N>& src) {
  Run<DstElem, N> dst;
  if constexpr (is_same<SrcElem, qint32_t> || is_same<DstElem, qint32_t>) {
    convert_widely(p, src, dst);
  } else {
    float real[N];
#pragma unroll
    for (int e = 0; e < N; ++e) real[e] = src.real(e, p.src_steps);
    dst.set(real, p.dst_steps);
  }
  return dst;
}

extern "C" __global__ void type_cvt_strided(const __grid_constant__ Params p) {
  const auto read = [&](const long long (&at)[2], auto length) {
    return Run<SrcElem, decltype(length)::VALUE>::from(element<SrcElem>(p.src) + at[1]);
  };
  for_each_run(p.elements, {&p.dst, &p.src}, read, [&](const auto& src) { return converted(p, src); });
}
