// A FusedAttnBackward problem. With P the softmax and dP = diff * vᵀ, the gradient of the logits is P * (dP - delta).
#pragma once
#include "../forward/problem.cuh"

namespace ok {

// Each gradient has the axes of its tensor, and is null if unwanted. `delta` has those of lse.
struct GradientProblem {
  AttnProblem forward;
  TensorRef diff;
  TensorRef dlse;
  TensorRef dq;
  TensorRef dk;
  TensorRef dv;
  TensorRef delta;      // diff · out - dlse
  long long to_excess;  // in floats, from a row's delta to its excess; see score_gradient.cuh
  int* large_marks;     // for each of LARGE_MARKS parts of lse, whether it has a large value
};

// Above this, the rounding of lse and of the logits in float32 shows in a 16-bit weight.
constexpr float LARGE_LSE = 512.f;
constexpr int LARGE_MARKS = 128;

__forceinline__ bool is_large(float lse) { return fabsf(lse) > LARGE_LSE && fabsf(lse) < infinity(); }

// By a whole warp.
__forceinline__ bool has_large_rows(const GradientProblem& problem) {
  static_assert(LARGE_MARKS == 4 * 32);
  const int4 marks = reinterpret_cast<const int4*>(problem.large_marks)[threadIdx.x % 32];
  return __any_sync(WHOLE_WARP, marks.x | marks.y | marks.z | marks.w);
}

}  // namespace ok
