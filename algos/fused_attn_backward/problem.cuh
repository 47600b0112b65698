// A FusedAttnBackward problem. With P the softmax and dP = diff * vᵀ, the gradient of the logits is P * (dP - delta).
#pragma once
#include "../fused_attn/problem.cuh"

namespace ok {

// Each gradient has the axes of its tensor, and is null if unwanted. `delta` and `excess` have those of lse.
struct GradientProblem {
  AttnProblem forward;
  TensorRef diff;
  TensorRef dlse;
  TensorRef dq;
  TensorRef dk;
  TensorRef dv;
  TensorRef delta;   // diff · out - dlse
  TensorRef excess;  // see score_gradient.cuh; null if there is no pass for dq
};

}  // namespace ok
