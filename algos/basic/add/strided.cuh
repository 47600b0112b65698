// dst = a + b on any layouts. Constants: those of elementwise.cuh, AElem, BElem.
#include "../../toolkit/elementwise.cuh"

using namespace ok;

struct Params {
  Elements elements;
  TensorRef dst;
  TensorRef a;
  TensorRef b;
  Steps dst_steps;
  Steps a_steps;
  Steps b_steps;
};

template <int N> struct Terms {
  Run<AElem, N> a;
  Run<BElem, N> b;

  __forceinline__ Run<DstElem, N> sum(const Params& p) const {
    float sums[N];
#pragma unroll
    for (int e = 0; e < N; ++e) sums[e] = __fadd_rn(a.real(e, p.a_steps), b.real(e, p.b_steps));
    Run<DstElem, N> dst;
    dst.set(sums, p.dst_steps);
    return dst;
  }
};

extern "C" __global__ void add_strided(const __grid_constant__ Params p) {
  const auto read = [&](const long long (&at)[3], auto length) {
    constexpr int N = decltype(length)::VALUE;
    return Terms<N>{Run<AElem, N>::from(element<AElem>(p.a) + at[1]), Run<BElem, N>::from(element<BElem>(p.b) + at[2])};
  };
  for_each_run(p.elements, {&p.dst, &p.a, &p.b}, read, [&](const auto& terms) { return terms.sum(p); });
}
