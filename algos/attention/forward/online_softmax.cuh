// Softmax one block of keys at a time, on MMA accumulators whose rows are a warp's 16 queries.
// Constants: DROPOUT, and ADJUST_SCORES, which is false when a positive scale and a softcap are the only rules besides
// masking.
#pragma once
#include "../shared/bias_block.cuh"
#include "../shared/packing.cuh"
#include "../../toolkit/row_softmax.cuh"
#include "draft_rows.cuh"
#include "problem.cuh"

namespace ok {

// With SCALES_ROWS, the products of each row have a factor of their own, from `scale_row`.
template <class WeightElem = Elem, bool SCALES_ROWS = false> class OnlineSoftmax {
 public:
  // `strip` gives a StripRow for each of the 16 rows. With dropout it is a Strip whose rows are tokens.
  template <class Rows>
  __forceinline__ OnlineSoftmax(const AttnProblem& problem, int batch, const Rows& strip, int queries, int keys)
      : keys_(keys) {
    if constexpr (DROPOUT && is_same<Rows, Strip>) {
      own_query_ = strip.first_query + own_row(0);
      mask_ = dropout_mask(problem, batch, strip.head);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [head, query] = strip[own_row(row)];
      // Padding follows the last real query: that reads no bias out of bounds, and forces no masking.
      const ScorePolicy policy(problem.rules, batch, head, queries, keys);
      const int index = max(min(query, queries - 1), 0);
      queries_[row] = policy.query(index);
      if (policy.is_drafting()) drafts_.load(row, problem.rules.draft_mask, batch, index, queries, keys);
      largest_[row] = LOWEST_FLOAT;
      sum_[row] = 0.f;
    }
    seen_by_all_ = {__reduce_max_sync(WHOLE_WARP, max(queries_[0].visible.begin, queries_[1].visible.begin)),
                    __reduce_min_sync(WHOLE_WARP, min(queries_[0].visible.end, queries_[1].visible.end))};
  }

  __forceinline__ void scale_row(int row, float factor, const ScoreRules& rules) {
    // Flushed to zero, it would turn a hidden score into NaN.
    row_factor_[row] = ADJUST_SCORES ? factor : fmaxf(factor * rules.log2_scale, 1e-30f);
  }

  // A staged bias is left to the caller.
  template <template <int> class Block, int KEYS>
  __forceinline__ BlockTerms<KEYS / 2> load_terms(const ScoreRules& rules, Block<KEYS> block) const {
    BlockTerms<KEYS / 2> terms{};
    terms.shown.load(rules, block, queries_[0].index, queries_[1].index,
                     [&](int row, int key) { return masks_show(rules, queries_[row], min(key, keys_ - 1)); });
    if (HAS_BIAS && !is_bias_staged(rules)) terms.bias.load(rules, queries_, block.first_key, keys_);
    return terms;
  }

  // Turns a block's products into logits, which plain scores are but for their scale and cap.
  template <int N>
  __forceinline__ void apply_rules(float (&scores)[N], const BlockTerms<N>& terms, const ScoreRules& rules,
                                   KeyBlock<2 * N> block) const {
    if constexpr (ADJUST_SCORES) {
      if (SCALES_ROWS) scale_rows(scores, row_factor_);
      const int own_key = block.first_key + own_first_column();
      ScorePolicy::to_logits(
          scores, rules, [&](int e) -> const Query& { return queries_[row_of(e)]; },
          [&](int e) { return own_key + column_of(e); }, [&](int e) { return terms.bias.at(e); });
    }
    if (!block.is_full(seen_by_all_)) hide_outside(scores, block, queries_[0].visible, queries_[1].visible);
    terms.shown.hide(scores);
    if (HAS_DRAFT_MASK) drafts_.hide(scores, block);
  }

  // Takes in a block's largest logits, and gives the factor for what was summed before. False if that is 1 in all the
  // warp's rows.
  template <int N>
  __forceinline__ bool raise_largest(float (&logits)[N], float (&rescale)[2], const ScoreRules& rules) {
    const float to_log2[2] = {log2_factor(0, rules), log2_factor(1, rules)}, before[2] = {largest_[0], largest_[1]};
    // Two chains a row hide the latency of fmaxf.
    float chains[4] = {logits[0], logits[1], logits[2], logits[3]}, own_score[2], own_top[2], top[2];
#pragma unroll
    for (int e = 4; e < N; ++e) chains[e % 4] = fmaxf(chains[e % 4], logits[e]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      own_score[row] = fmaxf(chains[2 * row], chains[2 * row + 1]);
      const float plain =
          CAPS_PRODUCTS ? capped(rules.product_cap, own_score[row], 0.f) : fmaf(own_score[row], to_log2[row], alarm_);
      own_top[row] = fmaxf(before[row], ADJUST_SCORES ? own_score[row] : plain);
      top[row] = lanes_max<4>(own_top[row]);
    }
    float fall[2];  // of the weights so far, in powers of two
#pragma unroll
    for (int row = 0; row < 2; ++row) fall[row] = (before[row] - top[row]) * (ADJUST_SCORES ? LOG2_E : 1.f);
    // Both votes hide under the shuffles. A branch that skips those costs more than it saves.
    bool raises = __any_sync(WHOLE_WARP, own_top[0] > before[0] || own_top[1] > before[1]);
    if (CAPS_PRODUCTS) {
      is_far_above_ = __any_sync(WHOLE_WARP, fmaxf(own_score[0], own_score[1]) >= rules.product_cap.reach);
    }
    if (!ADJUST_SCORES && !CAPS_PRODUCTS &&
        __builtin_expect(__any_sync(WHOLE_WARP, fmaxf(fabsf(own_top[0]), fabsf(own_top[1])) > LARGE), 0)) {
      raise_and_shift(logits, own_score, fall, to_log2);
      top[0] = largest_[0], top[1] = largest_[1], raises = true;
    }
    largest_[0] = top[0], largest_[1] = top[1];
#pragma unroll
    for (int row = 0; row < 2; ++row) rescale[row] = fast_exp2(fall[row]), sum_[row] *= rescale[row];
    return raises;
  }

  // Gives and sums the block's weights, as packed pairs or as floats, which may replace the logits. They are taken
  // against the true largest logit so far, so that the weight that counts most is 1 and loses nothing to rounding.
  // Keeping an earlier maximum is up to 15% faster on an H100, but raises the error by up to 29%.
  template <int N, class Weight>
  __forceinline__ void weigh(const float (&logits)[N], Weight* weights, const ScoreRules& rules) {
    float sums[2];  // apart from the running sums, which would round small weights away
    if constexpr (CAPS_PRODUCTS) {
      weigh_capped(logits, weights, sums, rules.product_cap);
    } else {
      exponentiate<N>(weights, sums, [&](int e) {
        // A bias may be as low as float32 goes, so there the difference must come before the product.
        const float base = largest_[row_of(e)], to_log2 = log2_factor(row_of(e), rules);
        return ADJUST_SCORES ? (logits[e] - base) * to_log2 : fmaf(logits[e], to_log2, -base);
      });
    }
    sum_[0] += sums[0], sum_[1] += sums[1];
  }

  // Both steps, for a caller with nothing to do between them.
  template <int N, class Weight>
  __forceinline__ void absorb(float (&logits)[N], Weight* weights, float (&rescale)[2], const ScoreRules& rules) {
    raise_largest(logits, rescale, rules);
    weigh(logits, weights, rules);
  }

  // The kept weights are scaled up by `finish`, as part of `value_scale`.
  template <class Weight, int COUNT>
  __forceinline__ void drop(Weight (&weights)[COUNT], const DropoutRule& rule, int first_key) const {
    constexpr int N = is_same<Weight, float> ? COUNT : 2 * COUNT;
#pragma unroll
    for (int first = 0; DROPOUT && first < N; first += 8) {
      bool kept[8];
      mask_.keeps_in_block<false>(kept, rule, own_query_, first_key + own_first_column() + column_of(first));
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if constexpr (is_same<Weight, float>) {
          weights[first + e] = kept[e] ? weights[first + e] : 0.f;
        } else {
          weights[(first + e) / 2] &= kept[e] ? ~0u : 0xffff0000u >> 16 * (e % 2);
        }
      }
    }
  }

  // Of one of the thread's rows, by a whole warp: the largest logit, and the sum of exp(logit - largest).
  __forceinline__ float2 summary(int row, const ScoreRules& rules, bool is_padding) const {
    const float sum = lanes_sum<4>(sum_[row]);
    const float large =
        SCALES_ROWS ? __fmul_rn(shift_[row] * row_factor_[row], LN_2) : ScorePolicy::scaled(shift_[row], rules);
    const float largest = ADJUST_SCORES ? largest_[row] : shift_[row] != 0.f ? large : __fmul_rn(largest_[row], LN_2);
    return {largest, is_padding ? 0.f : sum};
  }

  // Gives the factors that normalise the sums of values, and writes lse.
  __forceinline__ void finish(float (&factor)[2], const AttnProblem& problem, int batch, const Strip& strip,
                              int query_start, int queries) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [head, query] = strip[own_row(row)];
      const auto [largest, sum] = summary(row, problem.rules, query >= queries);
      const Normalizer result = normalize(largest, sum, sink_logit(problem.rules.sinks, head));
      factor[row] = result.factor * problem.value_scale;
      if (problem.lse.data && threadIdx.x % 4 == 0 && query < rows_to_write(problem.queries, queries)) {
        *element<float>(problem.lse, batch, head, query_start + query) = result.lse;
      }
    }
  }

 private:
  static constexpr bool CAPS_PRODUCTS = HAS_SOFTCAP && !ADJUST_SCORES;

  template <int N, class Weight, class Power>
  __forceinline__ void exponentiate(Weight* weights, float (&sums)[2], Power power) const {
#pragma unroll
    for (int e = 0; e < N; e += 2) {
      const float low = fast_exp2(power(e)), high = fast_exp2(power(e + 1));
      sums[row_of(e)] = (e < 4 ? low : sums[row_of(e)] + low) + high;
      if constexpr (is_same<Weight, float>) {
        weights[e] = low, weights[e + 1] = high;
      } else {
        weights[e / 2] = pack_pair<WeightElem>(low, high);
      }
    }
  }

  // It tries the polynomial, and learns meanwhile whether a product lay below its reach. Either way gives the others
  // the same bits.
  template <int N, class Weight>
  __forceinline__ void weigh_capped(const float (&products)[N], Weight* weights, float (&sums)[2],
                                    const ProductCap& cap) const {
    if (!is_same<Weight, float> && !is_far_above_) {
      unsigned deepest[2] = {};
      exponentiate<N>(weights, sums, [&](int e) {
        deepest[e % 2] = max(deepest[e % 2], depth_of(products[e]));
        return capped_near(cap, products[e], largest_[row_of(e)]);
      });
      if (__builtin_expect(__all_sync(WHOLE_WARP, max(deepest[0], deepest[1]) < depth_of(-cap.reach)), 1)) return;
    }
    exponentiate<N>(weights, sums, [&](int e) {
      float product = products[e];
      asm volatile("" : "+f"(product));  // or the first attempt would keep its terms in registers for this one
      return capped(cap, product, largest_[row_of(e)]);
    });
  }

  // The largest logit starts finite, so that a row that has seen no key has weights of 0 and not NaN.
  static constexpr float LOWEST_FLOAT = -0x1.fffffep127f;

  __forceinline__ float log2_factor(int row, const ScoreRules& rules) const {
    return ADJUST_SCORES ? LOG2_E : SCALES_ROWS ? row_factor_[row] : rules.log2_scale;
  }

  // The exponential's own FMA scales a plain score and subtracts `largest_`, which was rounded while the product is
  // not. Above this size the difference shows in a 16-bit weight, and far above it the exponential overflows.
  static constexpr float LARGE = 0x1p10f;

  // So a large row has its largest score, `shift_`, subtracted here in every block, and its `largest_` is 0. The warp's
  // other rows get the same bits as without it.
  // The test for such a row hides under the shuffles. A branch of its own, or a retry of the tile, costs 2 to 4%.
  template <int N>
  __forceinline__ void raise_and_shift(float (&scores)[N], const float (&own_score)[2], float (&fall)[2],
                                       const float (&to_log2)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool was_large = shift_[row] != 0.f;
      const float score = lanes_max<4>(was_large ? fmaxf(shift_[row], own_score[row]) : own_score[row]);
      const float top = fmaxf(was_large ? LOWEST_FLOAT : largest_[row], __fmul_rn(score, to_log2[row]));
      const bool is_large = fabsf(top) > LARGE && top > LOWEST_FLOAT;
      fall[row] = was_large ? (shift_[row] - score) * to_log2[row] : largest_[row] - top;
      largest_[row] = is_large ? 0.f : top;
      shift_[row] = is_large ? score : 0.f;
    }
    alarm_ = shift_[0] != 0.f || shift_[1] != 0.f ? infinity() : 0.f;
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] -= shift_[row_of(e)];
  }

  Query queries_[2];
  KeyRange seen_by_all_;  // of the warp's queries
  float largest_[2];      // of plain scores, in powers of two
  float shift_[2] = {};
  float row_factor_[2];
  float alarm_ = 0.f;  // infinite beside a large row, so that every block looks large
  float sum_[2];       // over the thread's own columns
  bool is_far_above_;  // whether a product of this block is, for the cap's polynomial
  int keys_;
  int own_query_;
  DropoutMask mask_;
  DraftRows drafts_;
};

}  // namespace ok
