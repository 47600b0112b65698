// A FusedAttnForward problem, and the parts of it that do not depend on how products are computed.
// Constants: Elem, HEAD_SIZE, VALUE_SIZE.
#pragma once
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
  int heads;
  int group_size;     // query heads that share a KV head
  float value_scale;  // of quantised values
};

// The rows of `out` that a sequence must write: its padding too, unless it is packed.
__forceinline__ int rows_to_write(const AttnProblem& problem, int queries) {
  return problem.queries.packed ? queries : problem.queries.rows;
}

// The result for a token that attends to nothing.
__forceinline__ void clear_row(const AttnProblem& problem, int batch, int row) {
#pragma unroll 1
  for (int head = 0; head < problem.heads; ++head) {
    uint4* const out = reinterpret_cast<uint4*>(element<Elem>(problem.out, batch, row, head));
#pragma unroll 1
    for (int chunk = 0; chunk < VALUE_SIZE / 8; ++chunk) out[chunk] = uint4{};
    if (problem.lse.data) *element<float>(problem.lse, batch, head, row) = minus_infinity();
  }
}

// The work that belongs to no tile: reporting bad lengths, and clearing the packed rows before the first sequence
// and after the last. Called by `threads` threads, numbered `thread`, of the whole launch.
__forceinline__ void tend_to_batch(const AttnProblem& problem, const StreamState& state, long long thread,
                                   long long threads) {
  const Sequences& queries = problem.queries;
  report_bad_lengths(queries, state, thread, threads);
  report_bad_lengths(problem.keys, state, thread, threads);
  if (!queries.packed) return;
  const int first = min(max(queries.cu_seqlens[0], 0), queries.rows);
  const int end = min(max(queries.cu_seqlens[queries.batch * queries.stride], first), queries.rows);
  for (long long spare = thread; spare < queries.rows - (end - first); spare += threads) {
    clear_row(problem, 0, spare < first ? spare : spare + (end - first));
  }
}

}  // namespace ok
