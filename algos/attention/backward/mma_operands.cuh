// One side of a pass in shared memory, for the kernels on mma.sync: q, diff and the terms, or k and v.
#pragma once
#include "../shared/mma_tiles.cuh"
#include "score_gradient.cuh"

namespace ok {

struct Absent {};

template <int TOKENS, bool QUERIES> struct Operands {
  MmaTile<Elem, TOKENS, HEAD_SIZE> for_scores;
  Choose<QUERIES || FOR_SCORES, MmaTile<Elem, TOKENS, VALUE_SIZE>, Absent> for_dweights;
  Choose<QUERIES, QueryTerms<TOKENS>, Absent> terms;

  // By the whole block. It gives what `set_terms` takes, which is best left until that read has landed. The operands are
  // complete after both, wait_for_copies and a barrier.
  template <bool CAREFUL>
  __forceinline__ QueryRow start_loading(const GradientProblem& problem, int batch, int head, const Sequence& sequence, int first) {
    for_scores.load(QUERIES ? problem.forward.q : problem.forward.k, batch, head, sequence, first);
    if constexpr (QUERIES || FOR_SCORES) for_dweights.load(QUERIES ? problem.diff : problem.forward.v, batch, head, sequence, first);
    if (!QUERIES || threadIdx.x >= TOKENS) return {};
    return read_row<CAREFUL>(problem, batch, head, sequence.start, sequence.length, first + threadIdx.x);
  }

  template <bool CAREFUL> __forceinline__ void set_terms(const ScoreRules& rules, const QueryRow& row) {
    if constexpr (QUERIES) {
      if (threadIdx.x < TOKENS) terms.template set<CAREFUL>(threadIdx.x, rules, row);
    }
  }

  template <bool CAREFUL>
  __forceinline__ void load(const GradientProblem& problem, int batch, int head, const Sequence& sequence, int first) {
    set_terms<CAREFUL>(problem.forward.rules, start_loading<CAREFUL>(problem, batch, head, sequence, first));
  }
};

}  // namespace ok
