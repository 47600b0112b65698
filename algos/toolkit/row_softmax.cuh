// Softmax over a row in memory, and the last step that every softmax shares.
#pragma once
#include <oprkit/numeric.cuh>

namespace ok {

struct Normalizer {
  float factor;  // on exp(logit - largest)
  float lse;
};

// `sum` is that of exp(logit - largest). A row with no key gives zeros and -inf, whatever its sink.
__forceinline__ Normalizer normalize(float largest, float sum, float sink) {
  if (sum == 0.f) return {0.f, minus_infinity()};
  const float top = fmaxf(largest, sink);
  const float shrink = fast_exp2((largest - top) * LOG2_E);
  const float total = sum * shrink + fast_exp2((sink - top) * LOG2_E);
  return {__fdividef(shrink, total), top + __logf(total)};
}

// The softmax of the `count` logits that load(i) gives. A whole warp makes it, and every lane gets it.
struct RowSoftmax {
  float largest = minus_infinity();
  Normalizer normalizer;

  template <class Load> __forceinline__ RowSoftmax(long long count, float sink, Load load) {
    float sum = 0.f;
    for (long long i = threadIdx.x % 32; i < count; i += 32) largest = fmaxf(largest, load(i));
    largest = lanes_max<32>(largest);
    if (largest == minus_infinity()) largest = 0.f;
    for (long long i = threadIdx.x % 32; i < count; i += 32) sum += expf(load(i) - largest);
    normalizer = normalize(largest, lanes_sum<32>(sum), sink);
  }

  __forceinline__ float probability(float logit) const { return expf(logit - largest) * normalizer.factor; }
};

}  // namespace ok
