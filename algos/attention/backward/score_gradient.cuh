// From products to weights, and from the weights' gradients to the products', on MMA accumulators.
//
// A pass keeps a tile of rows and streams blocks of columns past it, so each gradient is summed in one thread's
// registers, in one order. Constants that say which pass this is:
//   KEY_ROWS     rows are keys and columns queries, not the reverse
//   FOR_SCORES   it needs the gradient of the scores, for dq, dk or dbias
//   FOR_VALUES   it needs the weights, for dv
//   FOR_BIAS     it wants the gradient of the bias, not of the products
//   FOR_TABLES   it wants that of the logits, for the tables of score_mod
// Others: ADJUST_SCORES and DROPOUT, as in the forward pass, HAS_KEY_WINDOWS, RENORMALIZE and STARTS_FROM_TERMS.
//
// With STARTS_FROM_TERMS, the accumulators of plain scores start at minus their queries' terms, not at zero. Along a
// row of keys each score has other terms, and reading those later would stall behind the products' own reads.
//
// A large lse swallows the log of its row's sum, so that exp(logit - lse) no longer sums to 1. The pass for dq measures
// that sum, and leaves its log2, the `excess`, for the other passes. It does so for the rows whose lse is large, and
// with RENORMALIZE, which goes with a float bias, for every row. Even looking for such rows slows the main loop, so a
// kernel has it twice, and takes the CAREFUL one only if the batch has any. Both give the other rows the same bits.
#pragma once
#include <oprkit/early_start.cuh>
#include "../shared/bias_block.cuh"
#include "problem.cuh"

namespace ok {

constexpr bool MEASURES_EXCESS = !KEY_ROWS && !FOR_BIAS && !FOR_TABLES;
constexpr ScoreInput SCORE_INPUT = FOR_BIAS ? BY_BIAS : FOR_TABLES ? BY_LOGIT : BY_PRODUCT;
// A large query's accumulators must start from nothing. Its excess times this is lost in the first product.
constexpr float VANISHING = 0x1p-100f;

// The base is lse, in the units in which it is subtracted, and the extra is the excess. A CAREFUL loop over plain
// scores differs. Along rows of queries it scales lse itself. Along rows of keys the extra is 0, except that a large
// query has lse there, and its excess times VANISHING as its base.
struct QueryTerm {
  float base;  // an infinite one makes all of a row's weights zero
  float delta;
  float extra;
};

__forceinline__ bool has_excess(float lse) { return RENORMALIZE || is_large(lse); }

// As global memory has it. Reading comes apart from `make_term`, so that several reads can be in flight.
struct QueryRow {
  float lse;
  float delta;
  float excess;
};

// A query past the end is one that sees nothing.
template <bool CAREFUL>
__forceinline__ QueryRow read_row(const GradientProblem& problem, int batch, int head, int start, int length,
                                  int query) {
  if (query >= length) return {minus_infinity(), 0.f, 0.f};
  const float* at_delta = element<float>(problem.delta, batch, head, start + query);
  return {*element<float>(problem.forward.lse, batch, head, start + query), *at_delta,
          CAREFUL && !MEASURES_EXCESS ? at_delta[problem.to_excess] : 0.f};
}

template <bool CAREFUL> __forceinline__ QueryTerm make_term(const ScoreRules& rules, const QueryRow& row) {
  const auto [lse, delta, excess] = row;
  const bool is_empty = lse == minus_infinity();
  QueryTerm term{is_empty ? infinity() : lse * (ADJUST_SCORES || (CAREFUL && !KEY_ROWS) ? 1.f : LOG2_E),
                 is_empty ? 0.f : delta, 0.f};
  if (STARTS_FROM_TERMS) {
    term = {is_empty ? minus_infinity() : __fdividef(-lse, rules.scale), is_empty ? 0.f : -delta, 0.f};
  }
  if (ADJUST_SCORES) term.extra = is_empty ? 0.f : excess;
  if (CAREFUL && !ADJUST_SCORES && KEY_ROWS && is_large(lse)) term.base = excess * VANISHING, term.extra = lse;
  return term;
}

// In shared memory, beside the queries that they belong to.
template <int QUERIES> struct alignas(16) QueryTerms {
  float base[QUERIES];
  float delta[QUERIES];
  float extra[MEASURES_EXCESS ? 4 : QUERIES];

  template <bool CAREFUL> __forceinline__ void set(int query, const ScoreRules& rules, const QueryRow& row) {
    const QueryTerm term = make_term<CAREFUL>(rules, row);
    base[query] = term.base;
    delta[query] = term.delta;
    if (CAREFUL && !MEASURES_EXCESS) extra[query] = term.extra;
  }
};

// Without a dq to write, its pass runs only to measure.
__forceinline__ bool is_pass_needless(const GradientProblem& problem) {
  if (!MEASURES_EXCESS || RENORMALIZE || problem.dq.data) return false;
  wait_for_previous_kernel();
  return !has_large_rows(problem);
}

// By whole warps, before they touch global memory. A pass along keys follows that for dq, or another along keys. It
// needs nothing from those but the excess, so without any it does not wait for them.
__forceinline__ void wait_for_terms(const GradientProblem& problem) {
  if constexpr (KEY_ROWS && !RENORMALIZE) {
    run_beside_previous_kernel();
    if (!has_large_rows(problem)) return;
  }
  wait_for_previous_kernel();
}

// By one warp of each block, as its last act.
__forceinline__ void outlast_previous_pass() {
  if (KEY_ROWS && blockIdx.x == 0) wait_for_previous_kernel();
}

// Passes that may overlap draw their tiles from different counters.
__forceinline__ int* own_counters(const StreamState& state) { return state.counters + 32 * (KEY_ROWS + !FOR_SCORES); }

// Calls work(Flag<CAREFUL>{}), by whole warps.
template <bool VALUE> struct Flag {
  static constexpr bool IS_SET = VALUE;
};

template <class Work> __forceinline__ void with_needed_care(const GradientProblem& problem, Work work) {
  if constexpr (RENORMALIZE) {
    work(Flag<true>{});
  } else {
    has_large_rows(problem) ? work(Flag<true>{}) : work(Flag<false>{});
  }
}

__forceinline__ ScorePolicy pass_policy(const ScoreRules& rules, int batch, int head, int rows, int columns) {
  return ScorePolicy(rules, batch, head, KEY_ROWS ? columns : rows, KEY_ROWS ? rows : columns);
}

// The columns that the rows from `first` to `last` can see.
__forceinline__ KeyRange columns_seen_by(const ScorePolicy& policy, int first, int last) {
  return KEY_ROWS ? policy.queries_seeing(first, last) : policy.keys_seen_by(first, last);
}

// Gives both of a thread's rows the same value in each column.
template <int N> __forceinline__ void fill_columns(float (&sums)[2 * N], const float (&by_column)[N]) {
#pragma unroll
  for (int e = 0; e < 2 * N; ++e) sums[e] = by_column[own_column_of(e)];
}

// For one warp's 16 rows and one query head. QUERIES is the length of the terms.
template <int QUERIES, bool CAREFUL> class ScoreGradient {
 public:
  __forceinline__ ScoreGradient(const AttnProblem& problem, int batch, int head, int first_row, int rows, int columns)
      : problem_(problem),
        own_row_(first_row + own_row(0)),
        rows_(rows),
        columns_(columns),
        policy_(pass_policy(problem.rules, batch, head, rows, columns)) {
    // Through a local, NVRTC reads the rules once. Through the member it reads them for each query.
    const ScorePolicy policy = pass_policy(problem.rules, batch, head, rows, columns);
    if (DROPOUT) mask_ = dropout_mask(problem, batch, head);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = clamped_row(row);
      if constexpr (KEY_ROWS) {
        own_[row].visible = policy.queries_seeing(index, index);
      } else {
        own_[row] = policy.query(index);
      }
    }
  }

  // For a pass that sums over its rows too. A padded row's weight could be infinite.
  __forceinline__ void hide_padded_rows() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (own_row_ + 8 * row >= rows_) own_[row].visible = {0, 0};
    }
  }

  // The thread's share of a block's terms, one for each of its columns.
  template <int N> __forceinline__ void read_columns(float (&own)[N], const float (&terms)[QUERIES]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) own[i] = terms[term_of(i / 2 * 4 + i % 2)];
  }

  // Whether the warp meets a large query among the terms. With queries as rows, the answer holds for the whole tile.
  __forceinline__ bool meets_large(const QueryTerms<QUERIES>& terms) const {
    if constexpr (!CAREFUL || RENORMALIZE || (ADJUST_SCORES && !MEASURES_EXCESS)) {
      return false;
    } else if constexpr (KEY_ROWS) {
      unsigned bits = 0;
#pragma unroll
      for (int first = 0; first < QUERIES; first += 32) {
        bits |= __float_as_uint(terms.extra[first + threadIdx.x % (QUERIES - first < 32 ? QUERIES - first : 32)]);
      }
      return __any_sync(WHOLE_WARP, bits);
    } else {
      return __any_sync(WHOLE_WARP, has_excess(terms.base[term_of(0)]) || has_excess(terms.base[term_of(2)]));
    }
  }

  // A block's bias and mask, which can arrive while its scores are computed. A staged bias is left to the caller.
  template <template <int> class Block, int COLUMNS>
  __forceinline__ BlockTerms<COLUMNS / 2> load(Block<COLUMNS> columns) const {
    const ScoreRules& rules = problem_.rules;
    BlockTerms<COLUMNS / 2> loaded{};
    loaded.shown.load(rules, columns, clamped_row(0), clamped_row(1), [&](int row, int unclamped) {
      const int column = min(unclamped, columns_ - 1);
      if (!KEY_ROWS) return masks_show(rules, own_[row], column);
      const Query query = policy_.query(column);
      return bool(query.sees(clamped_row(row)) & masks_show(rules, query, clamped_row(row)));
    });
    if (is_bias_staged(rules)) return loaded;
    if constexpr (HAS_BIAS && KEY_ROWS) {
      const BiasElem* const origin = policy_.query_seeing({}, 0, 0).bias;
      loaded.bias.load_turned(rules, origin, own_row_ - own_row(0), rows_, columns.first_key, columns_);
    } else if constexpr (HAS_BIAS) {
      loaded.bias.load(rules, own_, columns.first_key, columns_);
    }
    return loaded;
  }

  // `weights` gets the weights as packed pairs or as floats, without dropout's scale. `scores` is left as
  // `differentiate` needs it: each probability times its score's own slope, marked if it is dropped. `bases`, if given,
  // are from `read_columns`.
  template <int N, class Weight>
  __forceinline__ void weigh(float (&scores)[N], Weight* weights, const QueryTerms<QUERIES>& terms,
                             KeyBlock<2 * N> columns, BlockTerms<N> loaded, bool meets_large,
                             const float* bases = nullptr) {
    float row_bases[2] = {};
    if (SCALES_BASES) row_bases[0] = terms.base[term_of(0)] * LOG2_E, row_bases[1] = terms.base[term_of(2)] * LOG2_E;
    if constexpr (ADJUST_SCORES) {
      loaded.shown.keep_within(columns, own_[0].visible, own_[1].visible);
      loaded.bias.finish_turning();
      const auto go_on = [&](auto masks) {
        exponentiate<decltype(masks)::IS_SET>(scores, weights, terms, columns, loaded, row_bases, bases);
      };
      // A rare loop is not worth a second copy.
      (CAREFUL && !RENORMALIZE) || loaded.shown.hides_any() ? go_on(Flag<true>{}) : go_on(Flag<false>{});
    } else {
      if (meets_large) subtract_large_terms(scores, row_bases, terms);
      hide_outside(scores, columns, own_[0].visible, own_[1].visible);
      loaded.shown.hide(scores);
      exponentiate<false>(scores, weights, terms, columns, loaded, row_bases, bases);
      if (MEASURES_EXCESS && meets_large) {
#pragma unroll
        for (int e = 0; e < N; ++e) totals_[row_of(e)] += fabsf(scores[e]);
      }
    }
  }

  template <int N>
  __forceinline__ void weigh(float (&scores)[N], unsigned (&weights)[N / 2], const QueryTerms<QUERIES>& terms,
                             KeyBlock<2 * N> columns, bool meets_large, const float* bases = nullptr) {
    weigh(scores, weights, terms, columns, load(columns), meets_large, bases);
  }

  // From products to what score_mod is given.
  template <int N> __forceinline__ void scores_before_mod(float (&scores)[N], KeyBlock<2 * N> columns) const {
    const BlockTerms<N> loaded = load(columns);
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      float block[8];
      ScoreTrail trails[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) block[e] = scores[first + e];
      adjust(block, trails, loaded, first, columns.first_key + column_of(first) + own_first_column());
#pragma unroll
      for (int e = 0; e < 8; ++e) scores[first + e] = trails[e].before_mod;
    }
  }

  // Turns `scores` into their gradient, without the slope that they share.
  template <int N>
  __forceinline__ void differentiate(float (&scores)[N], const float (&dweights)[N], const QueryTerms<QUERIES>& terms,
                                     const float* deltas = nullptr) const {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const float delta = deltas ? deltas[own_column_of(e)] : terms.delta[term_of(e)];
      if constexpr (DROPOUT && HAS_MOD_SLOPES) {
        const bool is_dropped = __float_as_uint(scores[e]) & 1;
        scores[e] =
            marked(scores[e], true) * (is_dropped ? -delta : fmaf(dweights[e], problem_.dropout.keep_scale, -delta));
      } else if constexpr (DROPOUT) {
        scores[e] *= scores[e] > 0.f ? fmaf(dweights[e], problem_.dropout.keep_scale, -delta) : delta;
      } else {
        scores[e] *= STARTS_FROM_TERMS ? dweights[e] : dweights[e] - delta;
      }
    }
  }

  // Of the weights so far, in the thread's own columns.
  __forceinline__ float total(int row) const { return totals_[row]; }

 private:
  static constexpr bool SCALES_BASES = CAREFUL && !ADJUST_SCORES && !KEY_ROWS;

  // The sign marks a dropped weight, unless a slope may be negative. Then the lowest bit does.
  static __forceinline__ float marked(float sloped, bool is_kept) {
    if (DROPOUT && HAS_MOD_SLOPES) return __uint_as_float(__float_as_uint(sloped) & ~1u | !is_kept);
    return is_kept ? sloped : -sloped;
  }

  // With MASKS, adjusted scores may be hidden. Plain ones have been.
  template <bool MASKS, int N, class Weight>
  __forceinline__ void exponentiate(float (&scores)[N], Weight* weights, const QueryTerms<QUERIES>& terms,
                                    KeyBlock<2 * N> columns, const BlockTerms<N>& loaded, const float (&row_bases)[2],
                                    const float* bases) {
    const float to_log2 = problem_.rules.log2_scale;
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      const int own_column = columns.first_key + column_of(first) + own_first_column();
      float block[8];
      ScoreTrail trails[8];
      bool kept[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) block[e] = scores[first + e], kept[e] = true;
      if constexpr (ADJUST_SCORES) adjust(block, trails, loaded, first, own_column);
      if constexpr (DROPOUT) mask_.keeps_in_block<KEY_ROWS>(kept, problem_.dropout, own_row_, own_column);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int at = term_of(first + e);
        if (MASKS && !loaded.shown.shows(first + e)) block[e] = minus_infinity();
        const float base = bases ? bases[own_column_of(first + e)] : terms.base[at];
        // A large lse from another algorithm may lie far below the logits as they are rounded here.
        const float below_lse = CAREFUL ? min_or_nan(block[e] - base, 1.f) : block[e] - base;
        const float power = STARTS_FROM_TERMS ? block[e] * to_log2
                            : ADJUST_SCORES
                                ? fmaf(below_lse, LOG2_E, CAREFUL && !MEASURES_EXCESS ? -terms.extra[at] : 0.f)
                                : fmaf(block[e], to_log2, SCALES_BASES ? -row_bases[row_of(e)] : -base);
        block[e] = fast_exp2(power);
        if (MEASURES_EXCESS && ADJUST_SCORES && CAREFUL) totals_[row_of(e)] += block[e];
        const float sloped =
            ADJUST_SCORES ? ScorePolicy::times_own_slope<SCORE_INPUT>(block[e], problem_.rules, trails[e]) : block[e];
        scores[first + e] = marked(sloped, kept[e]);
      }
#pragma unroll
      for (int e = 0; FOR_VALUES && e < 8; e += 2) {
        const float low = kept[e] ? block[e] : 0.f, high = kept[e + 1] ? block[e + 1] : 0.f;
        if constexpr (is_same<Weight, float>) {
          weights[first + e] = low, weights[first + e + 1] = high;
        } else if constexpr (FOR_VALUES) {
          weights[(first + e) / 2] = pack_pair<Elem>(low, high);
        }
      }
    }
  }

  // Padding follows the last real row: that reads no bias out of bounds, and forces no masking.
  __forceinline__ int clamped_row(int row) const { return max(min(own_row_ + 8 * row, rows_ - 1), 0); }

  __forceinline__ int term_of(int e) const {
    return KEY_ROWS ? own_first_column() + column_of(e) : unsigned(own_row_) % QUERIES + 8 * row_of(e);
  }

  // Rounds a large query's logits as the forward pass rounded its largest, so that lse cancels that one exactly, and
  // leaves the differences in the units of products. No weight exceeds 1, whichever algorithm gave lse.
  template <int N>
  __forceinline__ void subtract_large_terms(float (&scores)[N], float (&row_bases)[2],
                                            const QueryTerms<QUERIES>& terms) const {
    const ScoreRules& rules = problem_.rules;
    const float inverse = __fdividef(1.f, rules.scale);
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const float lse = (KEY_ROWS ? terms.extra : terms.base)[term_of(e)];
      const float excess = KEY_ROWS ? terms.base[term_of(e)] * (LN_2 / VANISHING) : 0.f;
      if (!is_large(lse)) continue;
      scores[e] = (fminf(ScorePolicy::scaled(scores[e], rules) - lse, 0.f) - excess) * inverse;
      row_bases[row_of(e)] = 0.f;
    }
  }

  // From products to logits, for the 16 columns from accumulator `first` on.
  template <int N>
  __forceinline__ void adjust(float (&block)[8], ScoreTrail (&trails)[8], const BlockTerms<N>& loaded, int first,
                              int own_column) const {
    const ScorePolicy policy = policy_;  // as in the constructor
    const auto column = [&](int e) { return own_column + column_of(e); };
    const auto query_of = [&](int e) { return KEY_ROWS ? policy.query_seeing({}, column(e), 0) : own_[row_of(e)]; };
    const auto key_of = [&](int e) { return KEY_ROWS ? own_row_ + 8 * row_of(e) : column(e); };
    ScorePolicy::to_logits(
        block, problem_.rules, query_of, key_of, [&](int e) { return loaded.bias.at(first + e); }, trails);
    // Along a row of keys, the queries' windows are not one span.
#pragma unroll
    for (int e = 0; KEY_ROWS && HAS_KEY_WINDOWS && e < 8; ++e) {
      block[e] = policy.query(min(column(e), columns_ - 1)).sees(key_of(e)) ? block[e] : minus_infinity();
    }
  }

  const AttnProblem& problem_;
  int own_row_;
  int rows_;
  int columns_;
  ScorePolicy policy_;
  Query own_[2];  // of keys, only `visible`, which then spans queries
  float totals_[2] = {};
  DropoutMask mask_;
};

// A warp's rows of dq or dk, and of dv, in accumulators of SCORE_SUMS and VALUE_SUMS floats a thread.
template <int SCORE_SUMS, int VALUE_SUMS> struct RowGradients {
  float from_scores[FOR_SCORES ? SCORE_SUMS : 2] = {};
  float dv[FOR_VALUES ? VALUE_SUMS : 2] = {};
  float totals[2] = {};
  bool has_totals = RENORMALIZE;

  // Applies the scales, and zeroes the padding.
  __forceinline__ void finish(const GradientProblem& problem, int batch, int head, int first_row, int start, int rows) {
    const AttnProblem& forward = problem.forward;
    const float slope = ScorePolicy::shared_slope<BY_PRODUCT>(forward.rules);
    float scales[2] = {slope, slope};
    bool is_real[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = first_row + own_row(row);
      is_real[row] = index < rows;
      if (MEASURES_EXCESS && has_totals) {
        const float of_keys = lanes_sum<4>(totals[row]);
        if (!is_real[row]) continue;
        const float lse = *element<float>(forward.lse, batch, head, start + index);
        if (!has_excess(lse)) continue;
        const float total = of_keys == 0.f ? 1.f : of_keys + expf(sink_logit(forward.rules.sinks, head) - lse);
        // What rounding cannot explain belongs to keys outside this call, as in ring attention.
        if (!RENORMALIZE && fabsf(logf(total)) > 0x1p-20f * fabsf(lse)) continue;
        scales[row] /= total;
        if (threadIdx.x % 4 == 0) {
          element<float>(problem.delta, batch, head, start + index)[problem.to_excess] = log2f(total);
        }
      }
    }
#pragma unroll
    for (int e = 0; FOR_SCORES && e < SCORE_SUMS; ++e) {
      from_scores[e] = is_real[row_of(e)] ? from_scores[e] * scales[row_of(e)] : 0.f;
    }
#pragma unroll
    for (int e = 0; FOR_VALUES && e < VALUE_SUMS; ++e) {
      dv[e] = is_real[row_of(e)] ? dv[e] * (DROPOUT ? forward.dropout.keep_scale : 1.f) : 0.f;
    }
  }
};

}  // namespace ok
