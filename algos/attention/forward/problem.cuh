// A FusedAttnForward problem, and the parts of it that do not depend on how products are computed.
// Constants: Elem, HEAD_SIZE, VALUE_SIZE.
#pragma once
#include "../../toolkit/dropout.cuh"
#include "../shared/scores.cuh"
#include "../shared/sequences.cuh"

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

// Writes all of some heads' results for a token: those of one that attends to nothing, or else NaN.
__forceinline__ void fill_row(const AttnProblem& problem, int batch, int row, int first_head, int end_head,
                              bool spoils) {
  fill_heads<Elem, VALUE_SIZE>(problem.out, batch, row, first_head, end_head, spoils ? NAN_BITS : ZERO_BITS);
  if (!problem.lse.data) return;
#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    *element<float>(problem.lse, batch, head, row) = spoils ? not_a_number() : minus_infinity();
  }
}

// The same for a packed token outside all sequences, by a whole warp. A graph's padding may have thousands.
__forceinline__ void clear_row(const AttnProblem& problem, int row) {
  constexpr int WORDS = VALUE_SIZE / elements_a_word<Elem>;
#pragma unroll 1
  for (int word = threadIdx.x % 32; word < problem.heads * WORDS; word += 32) {
    __stcs(reinterpret_cast<uint4*>(element<Elem>(problem.out, 0, row, word / WORDS)) + word % WORDS,
           uint4{0, 0, 0, 0});
  }
#pragma unroll 1
  for (int head = threadIdx.x % 32; problem.lse.data && head < problem.heads; head += 32) {
    *element<float>(problem.lse, 0, head, row) = minus_infinity();
  }
}

// The work that belongs to no tile: reporting bad lengths, and writing the packed rows outside all good sequences.
// Called by `threads` threads, numbered `thread`, of the whole launch.
__forceinline__ void tend_to_batch(const AttnProblem& problem, const StreamState& state, long long thread,
                                   long long threads) {
  if (!has_lengths(problem.queries) && !has_lengths(problem.keys)) return;
  report_bad_lengths(problem.queries, state, thread, threads);
  report_bad_lengths(problem.keys, state, thread, threads);
  for_each_spare_row(problem.queries, thread / 32, threads / 32, [&](int row) { clear_row(problem, row); });
  for_each_lost_row(problem.queries, thread, threads,
                    [&](int row) { fill_row(problem, 0, row, 0, problem.heads, true); });
}

}  // namespace ok
