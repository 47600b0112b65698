// One side of a pass in shared memory, for the kernels on mma.sync: q, diff and the terms, or k and v.
#pragma once
#include "../shared/mma_tiles.cuh"
#include "score_gradient.cuh"

namespace ok {

template <int TOKENS, bool QUERIES> struct Operands {
  PaddedTile<Elem, TOKENS, HEAD_SIZE> for_scores;
  PaddedTile<Elem, TOKENS, VALUE_SIZE> for_dweights;
  QueryTerms<QUERIES ? TOKENS : 4> terms;

  // By the whole block. The tiles are complete after wait_for_copies and a barrier.
  template <bool CAREFUL>
  __forceinline__ void load(const GradientProblem& problem, int batch, int head, const Sequence& sequence, int first) {
    for_scores.load(QUERIES ? problem.forward.q : problem.forward.k, batch, head, sequence, first);
    for_dweights.load(QUERIES ? problem.diff : problem.forward.v, batch, head, sequence, first);
    if (QUERIES && threadIdx.x < TOKENS) {
      const QueryRow row = read_row<CAREFUL>(problem, batch, head, sequence.start, sequence.length, first + threadIdx.x);
      terms.template set<CAREFUL>(threadIdx.x, problem.forward.rules, row);
    }
  }
};

}  // namespace ok
