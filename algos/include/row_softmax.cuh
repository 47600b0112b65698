// Softmax over a row in memory, and the last step that every softmax shares.
#pragma once
#include "numeric.cuh"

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

// Called by a whole warp. Returns the log-sum-exp.
template <class Load, class Store>
__forceinline__ float warp_softmax(long long count, float sink, Load load, Store store) {
  const int lane = threadIdx.x % 32;
  float largest = minus_infinity(), sum = 0.f;
  for (long long i = lane; i < count; i += 32) largest = fmaxf(largest, load(i));
  largest = lanes_max<32>(largest);
  if (largest == minus_infinity()) largest = 0.f;
  for (long long i = lane; i < count; i += 32) sum += expf(load(i) - largest);
  const Normalizer row = normalize(largest, lanes_sum<32>(sum), sink);
  for (long long i = lane; i < count; i += 32) store(i, expf(load(i) - largest) * row.factor);
  return row.lse;
}

}  // namespace ok
