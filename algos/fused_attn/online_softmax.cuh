// Softmax one block of keys at a time, on MMA accumulators. A warp has 16 queries; lane l has rows l / 4 and
// l / 4 + 8, and of each eight columns the two from 2 * (l % 4). mma and wgmma share this layout.
// Constant: ADJUST_SCORES, which is false when a positive scale is the only rule besides masking.
#pragma once
#include <oprkit/row_softmax.cuh>
#include "problem.cuh"

namespace ok {

constexpr int row_of(int e) { return e / 2 % 2; }
constexpr int column_of(int e) { return e / 4 * 8 + e % 2; }

// Rounds accumulators to pairs, which is the A operand of the next product as it stands.
template <int N> __forceinline__ void pack_fragment(unsigned (&pairs)[N / 2], const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pack_pair<Elem>(values[2 * i], values[2 * i + 1]);
}

template <int N> __forceinline__ void scale_rows(float (&values)[N], const float (&factor)[2]) {
#pragma unroll
  for (int e = 0; e < N; ++e) values[e] *= factor[row_of(e)];
}

class OnlineSoftmax {
 public:
  // `first_query` is the warp's first.
  __forceinline__ OnlineSoftmax(const ScoreRules& rules, int batch, int head, int first_query, int queries, int keys)
      : slope_(ADJUST_SCORES ? alibi_slope(rules, batch, head) : 0.f), keys_(keys) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Padding follows the last real query: that reads no bias out of bounds, and forces no masking.
      const int query = max(min(query_index(first_query, row), queries - 1), 0);
      queries_[row] = describe_query(rules, batch, head, query, query, queries, keys);
      largest_[row] = minus_infinity();
      sum_[row] = 0.f;
    }
  }

  static __forceinline__ int query_index(int first_query, int row) {
    return first_query + threadIdx.x % 32 / 4 + 8 * row;
  }

  // Turns a block's products into unnormalised weights, and gives the factor for what was summed before.
  template <int N>
  __forceinline__ void absorb(float (&scores)[N], float (&rescale)[2], const ScoreRules& rules, int first_key) {
    const int own_key = first_key + threadIdx.x % 4 * 2;
    if constexpr (ADJUST_SCORES) {
      adjust_scores(
          scores, rules, slope_, keys_, [&](int e) -> const Query& { return queries_[row_of(e)]; },
          [&](int e) { return own_key + column_of(e); });
    }
    mask(scores, first_key, own_key);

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
  }

  // Normalises the sums of values, and writes lse.
  template <int N>
  __forceinline__ void finish(float (&context)[N], const AttnProblem& problem, int batch, int head, int first_query,
                              int query_start, int queries) {
    const float sink = sink_logit(problem.rules, head);
    float factor[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = query_index(first_query, row);
      const float sum = lanes_sum<4>(sum_[row]);
      const Normalizer result = normalize(largest_[row] * (ADJUST_SCORES ? 1.f : LN_2), query < queries ? sum : 0.f, sink);
      factor[row] = result.factor * problem.value_scale;
      if (problem.lse.data && threadIdx.x % 4 == 0 && query < rows_to_write(problem, queries)) {
        *element<float>(problem.lse, batch, head, query_start + query) = result.lse;
      }
    }
    scale_rows(context, factor);
  }

 private:
  // Blocks away from the edges pay only the two votes.
  template <int N> __forceinline__ void mask(float (&scores)[N], int first_key, int own_key) const {
    const KeyRange &upper = queries_[0].visible, &lower = queries_[1].visible;
    if (__any_sync(WHOLE_WARP, min(upper.end, lower.end) < first_key + 2 * N)) {
      const int end[2] = {upper.end - own_key, lower.end - own_key};
#pragma unroll
      for (int e = 0; e < N; ++e) scores[e] = column_of(e) < end[row_of(e)] ? scores[e] : minus_infinity();
    }
    if (__any_sync(WHOLE_WARP, max(upper.begin, lower.begin) > first_key)) {
      const int begin[2] = {upper.begin - own_key, lower.begin - own_key};
#pragma unroll
      for (int e = 0; e < N; ++e) scores[e] = column_of(e) >= begin[row_of(e)] ? scores[e] : minus_infinity();
    }
  }

  Query queries_[2];
  float largest_[2];
  float sum_[2];
  float slope_;
  int keys_;
};

}  // namespace ok
