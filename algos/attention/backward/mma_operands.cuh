// One side of a pass in shared memory, for the kernels on mma.sync: q, diff and the terms, or k and v.
#pragma once
#include "../shared/mma_tiles.cuh"
#include "score_gradient.cuh"

namespace ok {

struct Absent {};

template <int TOKENS, bool QUERIES> struct Operands {
  using ForScores = MmaTile<Elem, TOKENS, HEAD_SIZE>;
  using ForDweights = MmaTile<Elem, TOKENS, VALUE_SIZE>;
  static constexpr bool HAS_BOTH = QUERIES || FOR_SCORES;
  static_assert(!QUERIES || TOKENS <= ROLE_THREADS);

  ForScores for_scores;
  Choose<HAS_BOTH, ForDweights, Absent> for_dweights;
  Choose<QUERIES, QueryTerms<TOKENS>, Absent> terms;

  // One head of a sequence.
  struct Source {
    const GradientProblem& problem;
    int batch;
    int head;
    Sequence sequence;
    typename ForScores::Source for_scores{
        QUERIES ? problem.forward.q : problem.forward.k, batch, head, sequence.start, 0, sequence.length};
    typename ForDweights::Source for_dweights{
        QUERIES ? problem.diff : problem.forward.v, batch, head, sequence.start, 0, sequence.length};

    // Without a branch, so that it can run under a product. The sequence is not empty.
    template <bool CAREFUL> __forceinline__ QueryRow read_terms(int first) const {
      if (!QUERIES) return {};
      const int query = min(first + int(thread_in_role() % TOKENS), sequence.length - 1);
      return read_row<CAREFUL>(problem, batch, head, sequence.start, sequence.length, query);
    }
  };

  // These are by all threads of one role. The operands are complete after both, wait_for_copies and a barrier.
  __forceinline__ void load_tiles(const Source& source, int first) {
    for_scores.load(source.for_scores, first);
    if constexpr (HAS_BOTH) for_dweights.load(source.for_dweights, first);
  }

  template <bool CAREFUL> __forceinline__ void set_terms(const Source& source, int first, const QueryRow& row) {
    if constexpr (QUERIES) {
      const QueryRow own =
          first + int(thread_in_role()) < source.sequence.length ? row : QueryRow{minus_infinity(), 0.f, 0.f};
      if (thread_in_role() < TOKENS) terms.template set<CAREFUL>(thread_in_role(), source.problem.forward.rules, own);
    }
  }

  template <bool CAREFUL> __forceinline__ void load(const Source& source, int first) {
    load_tiles(source, first);
    set_terms<CAREFUL>(source, first, source.sequence.length ? source.template read_terms<CAREFUL>(first) : QueryRow{});
  }
};

}  // namespace ok
