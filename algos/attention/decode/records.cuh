// A whole row's partial result, as warps and pieces leave it for their merging.
#pragma once
#include "../shared/partials.cuh"

namespace ok {

struct alignas(16) Record {
  float4 context[QUADS];
  float2 softmax;
};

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
