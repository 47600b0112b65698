// The score policy: which keys a query sees, how q·k becomes a logit, and the derivative of that. Every attention
// kernel takes them from here. Constants: HAS_BIAS, BiasElem and HAS_DRAFT_MASK.
#pragma once
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

namespace ok {

struct ScoreRules {
  TensorRef bias;          // [batch, heads, queries, keys]
  TensorRef alibi_slopes;  // [batch, heads]
  TensorRef sinks;         // [heads]
  TensorRef key_windows;   // [2, queries]
  TensorRef draft_mask;    // [batch, query, key], over the last keys
  int draft_tokens;        // its side
  float scale;             // on q·k; includes the scale of quantised keys
  float log2_scale;        // that times log2(e)
  float pre_bias_scale;    // on a pre-scale bias
  float softcap;
  int keys_before;  // of the level key; large when unbounded
  int keys_after;
  bool bottom_right;
  bool pre_scale_bias;
};

struct KeyRange {
  int begin;
  int end;
};

// All that the policy needs to know of one query of one head.
struct Query {
  KeyRange visible;
  int level_key;
  float alibi_slope;
  const BiasElem* bias;

  __forceinline__ bool sees(int key) const { return key >= visible.begin && key < visible.end; }
};

// What a logit is differentiated by.
enum ScoreInput { BY_PRODUCT, BY_BIAS };

// An instance is the mask of one head of one sequence. The value and its derivative are static, and learn the rest from
// each score's Query, because a decoding step has several heads in one block of scores.
class ScorePolicy {
 public:
  __forceinline__ ScorePolicy(const ScoreRules& rules, int batch, int head, int queries, int keys)
      : rules_(rules), batch_(batch), head_(head), queries_(queries), keys_(keys),
        alibi_slope_(rules.alibi_slopes.data ? *element<float>(rules.alibi_slopes, batch, head) : 0.f) {}

  // The keys that `causal` and the window show to at least one of the queries from `first` to `last`.
  __forceinline__ KeyRange keys_seen_by(int first, int last) const {
    const int shift = diagonal_shift();
    const int begin = max(first + shift - rules_.keys_before, 0);
    const int end = is_drafting() ? keys_ : min(min(last, queries_ - 1) + shift + rules_.keys_after + 1, keys_);
    return first < queries_ && begin < end ? KeyRange{begin, end} : KeyRange{0, 0};
  }

  // Then the draft mask stands in for `causal`, and hides more of the keys that `keys_seen_by` gives.
  __forceinline__ bool is_drafting() const { return HAS_DRAFT_MASK && queries_ <= rules_.draft_tokens; }

  __forceinline__ bool draft_hides(int query, int key) const {
    const int column = key - (keys_ - queries_);
    return is_drafting() && column >= 0 && column < queries_ && !*element<bool>(rules_.draft_mask, batch_, query, column);
  }

  // The queries that they show at least one of the keys from `first` to `last`.
  __forceinline__ KeyRange queries_seeing(int first, int last) const {
    const int shift = diagonal_shift();
    const int begin = max(first - shift - rules_.keys_after, 0);
    const int end = min(min(last, keys_ - 1) - shift + rules_.keys_before + 1, queries_);
    return first < keys_ && begin < end ? KeyRange{begin, end} : KeyRange{0, 0};
  }

  // The same for one score, which spares a kernel the registers of `visible`. The window never passes a sink token.
  static __forceinline__ bool is_in_band(const ScoreRules& rules, const Query& query, int key, int sink_tokens) {
    const int age = query.level_key - key;
    return -age <= rules.keys_after && (age <= rules.keys_before || key < sink_tokens);
  }

  // `index` counts within the sequence, and `row` within `bias` and `key_windows`.
  __forceinline__ Query query(int index, int row) const {
    KeyRange visible = keys_seen_by(index, index);
    if (rules_.key_windows.data && index < queries_) {
      visible.begin = max(visible.begin, min(*element<int>(rules_.key_windows, 0, row), keys_));
      visible.end = min(visible.end, max(*element<int>(rules_.key_windows, 1, row), 0));
    }
    return {visible, index + diagonal_shift(), alibi_slope_, element<BiasElem>(rules_.bias, batch_, head_, row)};
  }

  __forceinline__ Query query(int index) const { return query(index, index); }

  static __forceinline__ BiasElem read_bias(const ScoreRules& rules, const Query& query, int column) {
    return query.bias[column * rules.bias.stride[3]];
  }

  // Keys from `keys` on are hidden anyway, and have none.
  static __forceinline__ BiasElem read_bias(const ScoreRules& rules, const Query& query, int key, int keys) {
    return key < keys ? read_bias(rules, query, key) : BiasElem{};
  }

  // The logit if the scale is the only rule. Never fused with the subtraction of the largest, which would then not cancel.
  static __forceinline__ float scaled(float product, const ScoreRules& rules) { return __fmul_rn(product, rules.scale); }

  // Turns products into logits in place. Score e has query_of(e), key_of(e) and bias_of(e). The caller then sets what a
  // query does not see to -inf, whatever came out. `slopes`, if given, holds ones, and gets what `times_own_slope` needs.
  template <int N, class QueryOf, class KeyOf, class BiasOf>
  static __forceinline__ void to_logits(float (&scores)[N], const ScoreRules& rules, QueryOf query_of, KeyOf key_of,
                                        BiasOf bias_of, float* slopes = nullptr) {
    scale_and_cap<true>(scores, rules, bias_of, slopes);
    add_terms<true>(scores, rules, query_of, key_of, bias_of);
  }

  // Its two halves, for a caller that skips the second unless `has_terms`. Each rule is its own pass, so that an unused
  // one costs a single branch. TRIES_SERIES repays a thread that has many scores.
  template <bool TRIES_SERIES, int N, class BiasOf>
  static __forceinline__ void scale_and_cap(float (&scores)[N], const ScoreRules& rules, BiasOf bias_of, float* slopes) {
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = scaled(scores[e], rules);
    if (HAS_BIAS && rules.pre_scale_bias) add_bias(scores, bias_of, rules.pre_bias_scale);
    if (rules.softcap > 0.f) apply_softcap<TRIES_SERIES>(scores, rules, slopes);
  }

  static __forceinline__ bool has_terms(const ScoreRules& rules) { return HAS_BIAS || rules.alibi_slopes.data; }

  // Unless KEYS_ARE_NEAR, they may be further apart than a float counts exactly.
  template <bool KEYS_ARE_NEAR, int N, class QueryOf, class KeyOf, class BiasOf>
  static __forceinline__ void add_terms(float (&scores)[N], const ScoreRules& rules, QueryOf query_of, KeyOf key_of,
                                        BiasOf bias_of) {
    if (rules.alibi_slopes.data) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        // Along a row of near keys, the first term is shared and the second is a constant.
        const int anchor = key_of(KEYS_ARE_NEAR ? 0 : e);
        scores[e] -= query_of(e).alibi_slope * fabsf(float(query_of(e).level_key - anchor) - float(key_of(e) - anchor));
      }
    }
    if (HAS_BIAS && !rules.pre_scale_bias) add_bias(scores, bias_of, 1.f);
  }

  // A logit's derivative has two factors: one of its own, which is 1 unless `has_own_slopes`, and one that all scores
  // share, which can therefore wait until their gradients are summed.
  static __forceinline__ bool has_own_slopes(const ScoreRules& rules) { return rules.softcap > 0.f; }

  template <ScoreInput INPUT>
  static __forceinline__ float times_own_slope(float value, const ScoreRules& rules, float slope) {
    // fmaxf drops the NaN that a hidden key's bias may bring.
    return INPUT == BY_PRODUCT || rules.pre_scale_bias ? value * fmaxf(slope, 0.f) : value;
  }

  template <ScoreInput INPUT> static __forceinline__ float shared_slope(const ScoreRules& rules) {
    return INPUT == BY_PRODUCT ? rules.scale : rules.pre_scale_bias ? rules.pre_bias_scale : 1.f;
  }

 private:
  // What to add to a query's index to get its level key.
  __forceinline__ int diagonal_shift() const { return rules_.bottom_right ? keys_ - queries_ : 0; }

  static __forceinline__ float with_bias(float score, bool keep, float) { return keep ? score : minus_infinity(); }
  template <class T> static __forceinline__ float with_bias(float score, T bias, float weight) {
    return fmaf(to_float(bias), weight, score);
  }

  template <int N, class BiasOf> static __forceinline__ void add_bias(float (&scores)[N], BiasOf bias_of, float weight) {
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = with_bias(scores[e], bias_of(e), weight);
  }

  template <bool TRIES_SERIES, int N>
  static __forceinline__ void apply_softcap(float (&scores)[N], const ScoreRules& rules, float* slopes) {
    const float inverse = __fdividef(1.f, rules.softcap);
    const auto cap = [&](auto tanh) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const float bent = tanh(scores[e] * inverse);
        scores[e] = rules.softcap * bent;
        if (slopes) slopes[e] = fmaf(-bent, bent, 1.f);
      }
    };
    // Most scores are far below the cap, and then need no exponential.
    float farthest = 0.f;
#pragma unroll
    for (int e = 0; e < N; ++e) farthest = fmaxf(farthest, fabsf(scores[e]));
    const bool are_small = TRIES_SERIES && farthest * inverse < TANH_SERIES_REACH;
    are_small ? cap([](float x) { return tanh_series(x); }) : cap([](float x) { return fast_tanh(x); });
  }

  const ScoreRules& rules_;
  int batch_;
  int head_;
  int queries_;
  int keys_;
  float alibi_slope_;
};

// A sink joins a row's softmax as a logit with no value.
__forceinline__ float sink_logit(const TensorRef& sinks, int head) {
  return sinks.data ? *element<float>(sinks, head) : minus_infinity();
}

}  // namespace ok
