// The score policy: which keys a query sees, how q·k becomes a logit, and the derivative of that. Every attention
// kernel takes them from here.
// Constants: HAS_BIAS, BiasElem, HAS_DRAFT_MASK, HAS_BLOCK_MASK, those of functions.cuh, and FIXES_RULES: whether
// HAS_SOFTCAP and HAS_ALIBI say what the kernel would otherwise find out as it runs.
#pragma once
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>
#include "functions.cuh"
#include "product_cap.cuh"

namespace ok {

// For tiles of queries, or of keys. block_mask.cuh explains it.
struct BlockLists {
  int* entries;    // [tile][capacity][2]
  int* counts;     // [tile]
  int* order;      // [tile]
  unsigned* bits;  // [slot][row][4]
  int capacity;
  int tiles_a_head;      // 0 if the heads share their lists
  int tiles_a_sequence;  // 0 if the sequences do, or are packed
  int slots;
};

struct ScoreRules {
  TensorRef bias;           // [batch, heads, queries, keys]
  TensorRef alibi_slopes;   // [batch, heads]
  TensorRef sinks;          // [heads]
  TensorRef key_windows;    // [batch, 2, queries]
  TensorRef window_starts;  // [batch], if its last axis is that of the packed tokens
  TensorRef draft_mask;     // [batch, query, key], over the last keys
  int draft_tokens;         // its side
  float scale;              // on q·k; includes the scale of quantised keys
  float log2_scale;         // that times log2(e)
  float pre_bias_scale;     // on a pre-scale bias
  float softcap;
  int keys_before;  // of the level key; large when unbounded
  int keys_after;
  bool bottom_right;
  bool pre_scale_bias;
  bool stages_bias;  // see staged_bias.cuh
  ScoreInputs score_inputs;
  MaskInputs mask_inputs;
  BlockLists lists;
  ProductCap product_cap;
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
  int batch;  // these three as the user's functions get them
  int head;
  int index;

  __forceinline__ bool sees(int key) const { return key >= visible.begin && key < visible.end; }
};

// What a logit is differentiated by.
enum ScoreInput { BY_PRODUCT, BY_BIAS, BY_LOGIT };

// What the way from a product to its logit leaves for the derivative.
struct ScoreTrail {
  float cap_slope = 1.f;
  float mod_slope = 1.f;
  float before_mod = 0.f;
};

// Then a slope may be negative, or NaN.
constexpr bool HAS_MOD_SLOPES = HAS_SCORE_MOD && !SCORE_MOD_ONLY_ADDS;

// An instance is the mask of one head of one sequence. The value and its derivative are static, and learn the rest from
// each score's Query, because a decoding step has several heads in one block of scores.
class ScorePolicy {
 public:
  __forceinline__ ScorePolicy(const ScoreRules& rules, int batch, int head, int queries, int keys)
      : rules_(rules),
        batch_(batch),
        head_(head),
        queries_(queries),
        keys_(keys),
        alibi_slope_(has_alibi(rules) ? *element<float>(rules.alibi_slopes, batch, head) : 0.f) {}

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
    return is_drafting() && column >= 0 && column < queries_ &&
           !*element<bool>(rules_.draft_mask, batch_, query, column);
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
      const int at = row + (rules_.window_starts.data ? *element<int>(rules_.window_starts, batch_) : 0);
      visible.begin = max(visible.begin, min(*element<int>(rules_.key_windows, batch_, 0, at), keys_));
      visible.end = min(visible.end, max(*element<int>(rules_.key_windows, batch_, 1, at), 0));
    }
    return query_seeing(visible, index, row);
  }

  // For a caller that has its own way to mask.
  __forceinline__ Query query_seeing(const KeyRange& visible, int index, int row) const {
    const BiasElem* const bias = element<BiasElem>(rules_.bias, batch_, head_, row);
    return {visible, index + diagonal_shift(), alibi_slope_, bias, batch_, head_, index};
  }

  __forceinline__ Query query(int index) const { return query(index, index); }

  static __forceinline__ BiasElem read_bias(const ScoreRules& rules, const Query& query, int column) {
    return query.bias[column * rules.bias.stride[3]];
  }

  // Keys from `keys` on are hidden anyway, and have none.
  static __forceinline__ BiasElem read_bias(const ScoreRules& rules, const Query& query, int key, int keys) {
    return key < keys ? read_bias(rules, query, key) : BiasElem{};
  }

  // The logit if the scale is the only rule. Never fused with the subtraction of the largest, which would then not
  // cancel.
  static __forceinline__ float scaled(float product, const ScoreRules& rules) {
    return __fmul_rn(product, rules.scale);
  }

  // Turns products into logits in place. Score e has query_of(e), key_of(e) and bias_of(e). The caller then sets what a
  // query does not see to -inf, whatever came out. `trails`, if given, get what `times_own_slope` needs.
  template <int N, class QueryOf, class KeyOf, class BiasOf>
  static __forceinline__ void to_logits(float (&scores)[N], const ScoreRules& rules, QueryOf query_of, KeyOf key_of,
                                        BiasOf bias_of, ScoreTrail* trails = nullptr) {
    scale_and_cap<true>(scores, rules, bias_of, trails);
    add_terms<true>(scores, rules, query_of, key_of, bias_of, trails);
  }

  // Its two halves, for a caller that skips the second unless `has_terms`. Each rule is its own pass, so that an unused
  // one costs a single branch. TRIES_SERIES repays a thread that has many scores.
  template <bool TRIES_SERIES, int N, class BiasOf>
  static __forceinline__ void scale_and_cap(float (&scores)[N], const ScoreRules& rules, BiasOf bias_of,
                                            ScoreTrail* trails) {
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = scaled(scores[e], rules);
    if (BIAS_STANDS_ALONE || (HAS_BIAS && rules.pre_scale_bias)) {
      add_bias(scores, bias_of, shared_slope<BY_BIAS>(rules));
    }
    if (has_softcap(rules)) apply_softcap<TRIES_SERIES>(scores, rules, trails);
  }

  static __forceinline__ bool has_terms(const ScoreRules& rules) {
    return HAS_BIAS || HAS_SCORE_MOD || HAS_MASK_MOD || has_alibi(rules);
  }

  // Unless KEYS_ARE_NEAR, they may be further apart than a float counts exactly.
  template <bool KEYS_ARE_NEAR, int N, class QueryOf, class KeyOf, class BiasOf>
  static __forceinline__ void add_terms(float (&scores)[N], const ScoreRules& rules, QueryOf query_of, KeyOf key_of,
                                        BiasOf bias_of, ScoreTrail* trails = nullptr) {
    if (has_alibi(rules)) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        // Along a row of near keys, the first term is shared and the second is a constant.
        const int anchor = key_of(KEYS_ARE_NEAR ? 0 : e);
        scores[e] -= query_of(e).alibi_slope * fabsf(float(query_of(e).level_key - anchor) - float(key_of(e) - anchor));
      }
    }
    if (HAS_BIAS && !BIAS_MASKS && !BIAS_STANDS_ALONE && !rules.pre_scale_bias) add_bias(scores, bias_of, 1.f);
#pragma unroll
    for (int e = 0; HAS_SCORE_MOD && e < N; ++e) {
      const Query& query = query_of(e);
      if (trails) trails[e].before_mod = scores[e];
      scores[e] = trails ? score_mod(rules.score_inputs, scores[e], query.batch, query.head, query.index, key_of(e),
                                     trails[e].mod_slope)
                         : score_mod(rules.score_inputs, scores[e], query.batch, query.head, query.index, key_of(e));
    }
    if (HAS_BIAS && BIAS_MASKS) add_bias(scores, bias_of, 1.f);
#pragma unroll
    for (int e = 0; HAS_MASK_MOD && !HAS_BLOCK_MASK && e < N; ++e) {
      scores[e] = mask_mod_shows(rules, query_of(e), key_of(e)) ? scores[e] : minus_infinity();
    }
  }

  static __forceinline__ bool mask_mod_shows(const ScoreRules& rules, const Query& query, int key) {
    return mask_mod(rules.mask_inputs, query.batch, query.head, query.index, key);
  }

  // A logit's derivative has two factors: one of its own, and one that all scores share, which can therefore wait until
  // their gradients are summed. `value` is 0 for a hidden score, whose slopes may be NaN.
  template <ScoreInput INPUT>
  static __forceinline__ float times_own_slope(float value, const ScoreRules& rules, const ScoreTrail& trail) {
    if (INPUT == BY_LOGIT) return value;
    if (HAS_MOD_SLOPES) value = value == 0.f ? 0.f : value * trail.mod_slope;
    const bool is_capped = (!FIXES_RULES || HAS_SOFTCAP) && (INPUT == BY_PRODUCT || rules.pre_scale_bias);
    return is_capped ? value * fmaxf(trail.cap_slope, 0.f) : value;
  }

  template <ScoreInput INPUT> static __forceinline__ float shared_slope(const ScoreRules& rules) {
    return INPUT == BY_PRODUCT ? rules.scale : INPUT == BY_BIAS && rules.pre_scale_bias ? rules.pre_bias_scale : 1.f;
  }

 private:
  static constexpr bool BIAS_MASKS = is_same<BiasElem, bool>;
  // With no rule between their places, the two types of bias differ only in their weight, and need no branch.
  static constexpr bool BIAS_STANDS_ALONE = HAS_BIAS && !BIAS_MASKS && FIXES_RULES && !HAS_SOFTCAP && !HAS_ALIBI;

  static __forceinline__ bool has_softcap(const ScoreRules& rules) {
    return FIXES_RULES ? HAS_SOFTCAP : rules.softcap > 0.f;
  }
  static __forceinline__ bool has_alibi(const ScoreRules& rules) {
    return FIXES_RULES ? HAS_ALIBI : rules.alibi_slopes.data != nullptr;
  }

  // What to add to a query's index to get its level key.
  __forceinline__ int diagonal_shift() const { return rules_.bottom_right ? keys_ - queries_ : 0; }

  static __forceinline__ float with_bias(float score, bool keep, float) { return keep ? score : minus_infinity(); }
  template <class T> static __forceinline__ float with_bias(float score, T bias, float weight) {
    return fmaf(to_float(bias), weight, score);
  }

  template <int N, class BiasOf>
  static __forceinline__ void add_bias(float (&scores)[N], BiasOf bias_of, float weight) {
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = with_bias(scores[e], bias_of(e), weight);
  }

  template <bool TRIES_SERIES, int N>
  static __forceinline__ void apply_softcap(float (&scores)[N], const ScoreRules& rules, ScoreTrail* trails) {
    const float inverse = __fdividef(1.f, rules.softcap);
    const auto cap = [&](auto tanh) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const float bent = tanh(scores[e] * inverse);
        scores[e] = rules.softcap * bent;
        if (trails) trails[e].cap_slope = fmaf(-bent, bent, 1.f);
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
