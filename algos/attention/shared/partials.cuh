// Partial results of one row over some of its tokens, and their merging: first among warps, then among pieces.
#pragma once
#include "../../toolkit/row_softmax.cuh"

namespace ok {

constexpr int QUADS = VALUE_SIZE / 4;

struct alignas(16) Record {
  float4 context[QUADS];  // unnormalised
  float2 softmax;         // the largest logit, and the sum of exp(logit - largest)
};

// Four channels of a row.
struct Partial {
  float4 context;
  float2 softmax;
};

__forceinline__ Partial empty_partial() { return {{0.f, 0.f, 0.f, 0.f}, {minus_infinity(), 0.f}}; }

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

// Called by a whole block once its records are written. True in the last of `count` blocks, which then sees all their
// records, and leaves the counter at zero.
__forceinline__ bool arrives_last(int* counter, int count) {
  __syncthreads();
  int before = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  }
  return __syncthreads_or(before == count - 1);
}

}  // namespace ok
