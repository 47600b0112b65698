// A FusedAttnForward problem, and the parts of it that do not depend on how products are computed.
// Constants: Elem, HEAD_SIZE, VALUE_SIZE.
#pragma once
#include <oprkit/dropout.cuh>
#include <oprkit/scores.cuh>
#include <oprkit/sequences.cuh>

namespace ok {

// q, k, v and out are [batch, token, head, channel] and lse is [batch, head, token]. Packed, their batch axis is 1.
struct AttnProblem {
  TensorRef q;
  TensorRef k;
  TensorRef v;
  TensorRef out;
  TensorRef lse;  // null if unwanted
  Sequences queries;
  Sequences keys;
  ScoreRules rules;
  DropoutRule dropout;
  int heads;
  int group_size;     // query heads that share a KV head
  float value_scale;  // of quantised values, and of the weights that dropout keeps
};

__forceinline__ DropoutMask dropout_mask(const AttnProblem& problem, int batch, int head) {
  return DropoutMask(problem.dropout, static_cast<long long>(batch) * problem.heads + head);
}

// The result for a token that attends to nothing.
__forceinline__ void clear_row(const AttnProblem& problem, int batch, int row) {
  clear_token<Elem, VALUE_SIZE>(problem.out, batch, row, problem.heads);
  if (!problem.lse.data) return;
#pragma unroll 1
  for (int head = 0; head < problem.heads; ++head) *element<float>(problem.lse, batch, head, row) = minus_infinity();
}

// The work that belongs to no tile: reporting bad lengths, and clearing packed rows outside all sequences.
// Called by `threads` threads, numbered `thread`, of the whole launch.
__forceinline__ void tend_to_batch(const AttnProblem& problem, const StreamState& state, long long thread,
                                   long long threads) {
  report_bad_lengths(problem.queries, state, thread, threads);
  report_bad_lengths(problem.keys, state, thread, threads);
  for_each_spare_row(problem.queries, thread, threads, [&](int row) { clear_row(problem, 0, row); });
}

}  // namespace ok
