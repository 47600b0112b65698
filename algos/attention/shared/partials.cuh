// Partial results of one row over some of its tokens, and their merging. Constants: VALUE_SIZE.
#pragma once
#include "../../toolkit/row_softmax.cuh"

namespace ok {

constexpr int QUADS = VALUE_SIZE / 4;

// Four channels of a row.
struct Partial {
  float4 context;  // unnormalised
  float2 softmax;  // the largest logit, and the sum of exp(logit - largest)
};

__forceinline__ Partial empty_partial() { return {{0.f, 0.f, 0.f, 0.f}, {minus_infinity(), 0.f}}; }

// A sum of NaN survives every merge, and spoils the row's output and lse.
__forceinline__ Partial spoiled(const Partial& part) { return {part.context, {part.softmax.x, not_a_number()}}; }

// exp(from - to), where both may be -inf.
__forceinline__ float shrink_factor(float from, float to) {
  return fast_exp2((from - (to == minus_infinity() ? 0.f : to)) * LOG2_E);
}

// Merges load(0) to load(count - 1), always in that order, with AT_ONCE loads in flight.
template <int AT_ONCE, class Load> __forceinline__ Partial merge_partials(int count, Load load) {
  Partial total = empty_partial();
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE) {
    Partial parts[AT_ONCE + 1];
    parts[AT_ONCE] = total;
    float top = total.softmax.x;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) parts[i] = first + i < count ? load(first + i) : empty_partial();
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) top = fmaxf(top, parts[i].softmax.x);
    total = empty_partial();
    total.softmax.x = top;
#pragma unroll
    for (const Partial& part : parts) {
      const float factor = shrink_factor(part.softmax.x, top);
      total.softmax.y += factor * part.softmax.y;
      total.context.x += factor * part.context.x;
      total.context.y += factor * part.context.y;
      total.context.z += factor * part.context.z;
      total.context.w += factor * part.context.w;
    }
  }
  return total;
}

}  // namespace ok
