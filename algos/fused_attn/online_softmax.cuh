// Softmax one block of keys at a time, on MMA accumulators whose rows are a warp's 16 queries.
// Constants: DROPOUT, and ADJUST_SCORES, which is false when a positive scale is the only rule besides masking.
#pragma once
#include <oprkit/fragments.cuh>
#include <oprkit/row_softmax.cuh>
#include "problem.cuh"

namespace ok {

class OnlineSoftmax {
 public:
  // `first_query` is the warp's first.
  __forceinline__ OnlineSoftmax(const AttnProblem& problem, int batch, int head, int first_query, int queries, int keys)
      : keys_(keys), own_query_(first_query + own_row(0)) {
    const ScoreRules& rules = problem.rules;
    slope_ = ADJUST_SCORES ? alibi_slope(rules, batch, head) : 0.f;
    if (DROPOUT) mask_ = dropout_mask(problem, batch, head);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Padding follows the last real query: that reads no bias out of bounds, and forces no masking.
      const int query = max(min(first_query + own_row(row), queries - 1), 0);
      queries_[row] = describe_query(rules, batch, head, query, query, queries, keys);
      largest_[row] = minus_infinity();
      sum_[row] = 0.f;
    }
  }

  // Turns a block's products into unnormalised weights, and gives the factor for what was summed before.
  template <int N>
  __forceinline__ void absorb(float (&scores)[N], float (&rescale)[2], const AttnProblem& problem, int first_key) {
    const ScoreRules& rules = problem.rules;
    const int own_key = first_key + own_first_column();
    if constexpr (ADJUST_SCORES) {
      adjust_scores(
          scores, rules, slope_, keys_, [&](int e) -> const Query& { return queries_[row_of(e)]; },
          [&](int e) { return own_key + column_of(e); });
    }
    hide_outside(scores, first_key, queries_[0].visible, queries_[1].visible);

    // Plain scores are scaled by the exponential's own FMA, so `largest_` is then in powers of two.
    const float to_log2 = ADJUST_SCORES ? LOG2_E : rules.scale * LOG2_E;
    // Two chains a row hide the latency of fmaxf.
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]}, reference[2];
#pragma unroll
    for (int e = 4; e < N; ++e) chains[e % 4] = fmaxf(chains[e % 4], scores[e]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float block_top = lanes_max<4>(fmaxf(chains[2 * row], chains[2 * row + 1]));
      const float top = fmaxf(largest_[row], block_top * (ADJUST_SCORES ? 1.f : to_log2));
      reference[row] = top == minus_infinity() ? 0.f : top;
      rescale[row] = fast_exp2((largest_[row] - reference[row]) * (ADJUST_SCORES ? to_log2 : 1.f));
      largest_[row] = top;
      sum_[row] *= rescale[row];
    }
#pragma unroll
    for (int e = 0; e < N; ++e) {
      // A bias may be as low as float32 goes, so there the difference must come before the product.
      const float base = reference[row_of(e)];
      scores[e] = fast_exp2(ADJUST_SCORES ? (scores[e] - base) * to_log2 : fmaf(scores[e], to_log2, -base));
      sum_[row_of(e)] += scores[e];
    }
    if constexpr (DROPOUT) drop(scores, problem.dropout, own_key);
  }

  // Normalises the sums of values, and writes lse.
  template <int N>
  __forceinline__ void finish(float (&context)[N], const AttnProblem& problem, int batch, int head, int first_query,
                              int query_start, int queries) {
    const float sink = sink_logit(problem.rules, head);
    float factor[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = first_query + own_row(row);
      const float sum = lanes_sum<4>(sum_[row]);
      const Normalizer result = normalize(largest_[row] * (ADJUST_SCORES ? 1.f : LN_2), query < queries ? sum : 0.f, sink);
      factor[row] = result.factor * problem.value_scale;
      if (problem.lse.data && threadIdx.x % 4 == 0 && query < rows_to_write(problem.queries, queries)) {
        *element<float>(problem.lse, batch, head, query_start + query) = result.lse;
      }
    }
    scale_rows(context, factor);
  }

 private:
  // The kept weights are scaled up by `finish`, as part of `value_scale`.
  template <int N> __forceinline__ void drop(float (&weights)[N], const DropoutRule& rule, int own_key) const {
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      bool kept[8];
      mask_.keeps_in_block<false>(kept, rule, own_query_, own_key + column_of(first));
#pragma unroll
      for (int e = 0; e < 8; ++e) weights[first + e] = kept[e] ? weights[first + e] : 0.f;
    }
  }

  Query queries_[2];
  float largest_[2];
  float sum_[2];
  float slope_;
  int keys_;
  int own_query_;
  DropoutMask mask_;
};

}  // namespace ok
