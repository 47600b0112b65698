// Softmax one block of keys at a time, on MMA accumulators whose rows are a warp's 16 queries.
// Constants: DROPOUT, and ADJUST_SCORES, which is false when a positive scale is the only rule besides masking.
#pragma once
#include <oprkit/fragments.cuh>
#include <oprkit/row_softmax.cuh>
#include "bias_block.cuh"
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
      to_log2_[row] = ADJUST_SCORES ? LOG2_E : power_of_two_from(rules.scale * LOG2_E);
      // It starts finite, also as a base, so that a row that has seen no key has weights of 0 and not NaN.
      largest_[row] = ADJUST_SCORES ? LOWEST_FLOAT : LOWEST_FLOAT * fminf(inverse_of_power(to_log2_[row]), 1.f);
      set_base(row);
      sum_[row] = 0.f;
    }
    seen_by_all_ = {__reduce_max_sync(WHOLE_WARP, max(queries_[0].visible.begin, queries_[1].visible.begin)),
                    __reduce_min_sync(WHOLE_WARP, min(queries_[0].visible.end, queries_[1].visible.end))};
  }

  template <int N> __forceinline__ BiasBlock<N> load_bias(const ScoreRules& rules, int first_key) const {
    BiasBlock<N> bias{};
    if constexpr (HAS_BIAS) bias.load(rules, queries_, first_key, keys_);
    return bias;
  }

  // Turns a block's products into logits, which plain scores are but for their scale.
  template <int N, class Bias>
  __forceinline__ void apply_rules(float (&scores)[N], const Bias& bias, const ScoreRules& rules, int first_key) const {
    if constexpr (ADJUST_SCORES) {
      const int own_key = first_key + own_first_column();
      adjust_scores(
          scores, rules, slope_, [&](int e) -> const Query& { return queries_[row_of(e)]; },
          [&](int e) { return own_key + column_of(e); }, [&](int e) { return bias.at(e); }, nullptr);
    }
    if (first_key < seen_by_all_.begin || first_key + 2 * N > seen_by_all_.end) {
      hide_outside(scores, first_key, queries_[0].visible, queries_[1].visible);
    }
  }

  // Takes in a block's largest logits, and gives the factor for what was summed before. With MAY_SKIP, a warp whose
  // rows have all seen larger ones gets false instead.
  template <bool MAY_SKIP, int N>
  __forceinline__ bool raise_largest(const float (&logits)[N], float (&rescale)[2], const ScoreRules& rules) {
    // Two chains a row hide the latency of fmaxf.
    float chains[4] = {logits[0], logits[1], logits[2], logits[3]};
#pragma unroll
    for (int e = 4; e < N; ++e) chains[e % 4] = fmaxf(chains[e % 4], logits[e]);
    const float own_top[2] = {fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])};
    if (MAY_SKIP && !__any_sync(WHOLE_WARP, own_top[0] > largest_[0] || own_top[1] > largest_[1])) return false;
    const float to_log2 = rules.scale * LOG2_E;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float before = base_[row];
      largest_[row] = lanes_max<4>(fmaxf(largest_[row], own_top[row]));
      if (!ADJUST_SCORES) to_log2_[row] = fabsf(largest_[row] * to_log2) > HUGE_BASE ? power_of_two_from(to_log2) : to_log2;
      set_base(row);
      rescale[row] = fast_exp2((before - base_[row]) * (ADJUST_SCORES ? LOG2_E : 1.f));
      sum_[row] *= rescale[row];
    }
    return true;
  }

  // Gives and sums the block's weights, as packed pairs or as floats, which may replace the logits. They are taken
  // against the true largest logit so far, so that the weight that counts most is 1 and loses nothing to rounding.
  template <int N, class Weight>
  __forceinline__ void weigh(const float (&logits)[N], Weight* weights) {
    const auto weight_of = [&](int e) {
      // A bias may be as low as float32 goes, so there the difference must come before the product.
      const int row = row_of(e);
      return fast_exp2(ADJUST_SCORES ? (logits[e] - base_[row]) * LOG2_E : fmaf(logits[e], to_log2_[row], -base_[row]));
    };
    float sums[2];  // apart from the running sums, which would round small weights away
#pragma unroll
    for (int e = 0; e < N; e += 2) {
      const float low = weight_of(e), high = weight_of(e + 1);
      sums[row_of(e)] = (e < 4 ? low : sums[row_of(e)] + low) + high;
      if constexpr (is_same<Weight, float>) {
        weights[e] = low, weights[e + 1] = high;
      } else {
        weights[e / 2] = pack_pair<Elem>(low, high);
      }
    }
    sum_[0] += sums[0], sum_[1] += sums[1];
  }

  // Both steps, for a caller with nothing to do between them.
  template <int N, class Weight>
  __forceinline__ void absorb(const float (&logits)[N], Weight* weights, float (&rescale)[2], const ScoreRules& rules) {
    raise_largest<false>(logits, rescale, rules);
    weigh(logits, weights);
  }

  // A sequence's last block, of whose keys the warp may see only the first few. It skips the others, 32 at a time.
  template <int N, int KEPT = ADJUST_SCORES ? N : 16>
  __forceinline__ void absorb_edge(float (&scores)[N], const BiasBlock<N>& bias, unsigned (&weights)[N / 2],
                                   const ScoreRules& rules, int first_key) {
    if constexpr (KEPT < N) {
      if (__any_sync(WHOLE_WARP, max(queries_[0].visible.end, queries_[1].visible.end) > first_key + 2 * KEPT)) {
        return absorb_edge<N, (KEPT + 16 < N ? KEPT + 16 : N)>(scores, bias, weights, rules, first_key);
      }
    }
    float kept[KEPT], rescale[2];
#pragma unroll
    for (int e = 0; e < KEPT; ++e) kept[e] = scores[e];
    apply_rules(kept, bias, rules, first_key);
    absorb(kept, weights, rescale, rules);
#pragma unroll
    for (int pair = KEPT / 2; pair < N / 2; ++pair) weights[pair] = 0;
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

  // Normalises the sums of values, and writes lse. The weights were given as Weight.
  template <class Weight = Elem, int N>
  __forceinline__ void finish(float (&context)[N], const AttnProblem& problem, int batch, int head, int first_query,
                              int query_start, int queries) {
    const float sink = sink_logit(problem.rules, head);
    float factor[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = first_query + own_row(row);
      float sum = lanes_sum<4>(sum_[row]), largest = largest_[row], unit = 1.f;
      if constexpr (!ADJUST_SCORES) {
        // The FMA leaves the base's rounding error in the largest weight, which for a large logit is then not 1. It
        // counts in the sum as it counted in the values, rounded, so that a row with one key gives that key's value.
        const float top = fast_exp2(fmaf(largest, to_log2_[row], -base_[row])), rounded = to_float(from_float<Weight>(top));
        unit = __fdividef(1.f, rounded);
        sum = sum == 0.f ? 0.f : fmaf(sum - top, unit, 1.f);
        largest = __fmul_rn(largest, problem.rules.scale);
      }
      const Normalizer result = normalize(largest, query < queries ? sum : 0.f, sink);
      factor[row] = result.factor * (unit * problem.value_scale);
      if (problem.lse.data && threadIdx.x % 4 == 0 && query < rows_to_write(problem.queries, queries)) {
        *element<float>(problem.lse, batch, head, query_start + query) = result.lse;
      }
    }
    scale_rows(context, factor);
  }

 private:
  static constexpr float LOWEST_FLOAT = -0x1.fffffep127f;
  // Above this, a base's rounding error could overflow the exponential. The row's factor then becomes a power of two,
  // which leaves no error. That sharpens its softmax up to twice, but the nearest score below its largest already has a
  // weight of under 2^-4, and float32 cannot tell those two apart.
  static constexpr float HUGE_BASE = 0x1p26f;

  // The least that is not below a positive x.
  static __forceinline__ float power_of_two_from(float x) { return __uint_as_float(__float_as_uint(x) + 0x7fffff & 0x7f800000); }
  static __forceinline__ float inverse_of_power(float x) { return __uint_as_float(0x7f000000 - __float_as_uint(x)); }

  // What the exponential subtracts. Its own FMA scales plain scores, so their base is in powers of two.
  __forceinline__ void set_base(int row) { base_[row] = ADJUST_SCORES ? largest_[row] : __fmul_rn(largest_[row], to_log2_[row]); }

  Query queries_[2];
  KeyRange seen_by_all_;  // of the warp's queries
  float largest_[2];  // of plain scores, before their scale
  float to_log2_[2];
  float base_[2];
  float sum_[2];  // over the thread's own columns
  float slope_;
  int keys_;
  int own_query_;
  DropoutMask mask_;
};

}  // namespace ok
