// Partial results of one row over some of its tokens, and their merging. Constants: VALUE_SIZE.
#pragma once
#include "../../toolkit/row_softmax.cuh"

namespace ok {

constexpr int QUADS = VALUE_SIZE / 4;

// WIDTH quads of a row's channels.
template <int WIDTH = 1> struct Partial {
  float4 context[WIDTH];  // unnormalised
  float2 softmax;         // the largest logit, and the sum of exp(logit - largest). A sum of NaN spoils the row

  static __forceinline__ Partial empty() { return {{}, {minus_infinity(), 0.f}}; }
};

// exp(from - to), where both may be -inf.
__forceinline__ float shrink_factor(float from, float to) {
  return fast_exp2((from - (to == minus_infinity() ? 0.f : to)) * LOG2_E);
}

// Merges load(0) to load(count - 1), always in that order, with AT_ONCE loads in flight.
template <int AT_ONCE, class Load> __forceinline__ auto merge_partials(int count, Load load) {
  using Part = decltype(load(0));
  Part total = Part::empty();
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE) {
    Part parts[AT_ONCE + 1];
    parts[AT_ONCE] = total;
    float top = total.softmax.x;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) parts[i] = first + i < count ? load(first + i) : Part::empty();
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) top = fmaxf(top, parts[i].softmax.x);
    total = Part::empty();
    total.softmax.x = top;
#pragma unroll
    for (const Part& part : parts) {
      const float factor = shrink_factor(part.softmax.x, top);
      total.softmax.y += factor * part.softmax.y;
#pragma unroll
      for (int i = 0; i < sizeof(part.context) / sizeof(float4); ++i) {
        float4& sum = total.context[i];
        const float4& term = part.context[i];
        sum = {fmaf(factor, term.x, sum.x), fmaf(factor, term.y, sum.y), fmaf(factor, term.z, sum.z),
               fmaf(factor, term.w, sum.w)};
      }
    }
  }
  return total;
}

}  // namespace ok
