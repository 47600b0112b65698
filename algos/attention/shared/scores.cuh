// From q·k to the logits of attention: scale, softcap, ALiBi, bias, and which keys a query sees.
// Constants: HAS_BIAS, and BiasElem.
#pragma once
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

namespace ok {

struct ScoreRules {
  TensorRef bias;          // [batch, heads, queries, keys]
  TensorRef alibi_slopes;  // [batch, heads]
  TensorRef sinks;         // [heads]
  TensorRef key_windows;   // [2, queries]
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

// What to add to a query's index to get its level key.
__forceinline__ int diagonal_shift(const ScoreRules& rules, int queries, int keys) {
  return rules.bottom_right ? keys - queries : 0;
}

// The keys that `causal` and the window show to at least one of the queries from `first` to `last`.
__forceinline__ KeyRange band(const ScoreRules& rules, int first, int last, int queries, int keys) {
  const int shift = diagonal_shift(rules, queries, keys);
  const int begin = max(first + shift - rules.keys_before, 0);
  const int end = min(min(last, queries - 1) + shift + rules.keys_after + 1, keys);
  return first < queries && begin < end ? KeyRange{begin, end} : KeyRange{0, 0};
}

// The queries that they show at least one of the keys from `first` to `last`.
__forceinline__ KeyRange band_of_keys(const ScoreRules& rules, int first, int last, int queries, int keys) {
  const int shift = diagonal_shift(rules, queries, keys);
  const int begin = max(first - shift - rules.keys_after, 0);
  const int end = min(min(last, keys - 1) - shift + rules.keys_before + 1, queries);
  return first < keys && begin < end ? KeyRange{begin, end} : KeyRange{0, 0};
}

struct Query {
  KeyRange visible;
  int level_key;
  const BiasElem* bias;
};

// `query` is its index in the sequence, and `row` its index in `bias` and `key_windows`.
__forceinline__ Query describe_query(const ScoreRules& rules, int batch, int head, int query, int row, int queries,
                                     int keys) {
  KeyRange visible = band(rules, query, query, queries, keys);
  if (rules.key_windows.data && query < queries) {
    visible.begin = max(visible.begin, min(*element<int>(rules.key_windows, 0, row), keys));
    visible.end = min(visible.end, max(*element<int>(rules.key_windows, 1, row), 0));
  }
  return {visible, query + diagonal_shift(rules, queries, keys), element<BiasElem>(rules.bias, batch, head, row)};
}

__forceinline__ float alibi_slope(const ScoreRules& rules, int batch, int head) {
  return rules.alibi_slopes.data ? *element<float>(rules.alibi_slopes, batch, head) : 0.f;
}

__forceinline__ float sink_logit(const ScoreRules& rules, int head) {
  return rules.sinks.data ? *element<float>(rules.sinks, head) : minus_infinity();
}

__forceinline__ float with_bias(float score, bool keep, float) { return keep ? score : minus_infinity(); }
template <class T> __forceinline__ float with_bias(float score, T bias, float weight) {
  return fmaf(to_float(bias), weight, score);
}

// Keys from `keys` on are hidden anyway, and have none.
__forceinline__ BiasElem read_bias(const ScoreRules& rules, const Query& query, int key, int keys) {
  return key < keys ? query.bias[key * rules.bias.stride[3]] : BiasElem{};
}

// Turns products into logits in place. Score e has query_of(e), key_of(e) and bias_of(e). Each rule is its own pass, so
// that an unused one costs a single branch. A softcap puts its derivatives in `cap_slopes`, if that is given.
template <int N, class QueryOf, class KeyOf, class BiasOf>
__forceinline__ void adjust_scores(float (&scores)[N], const ScoreRules& rules, float slope, QueryOf query_of,
                                   KeyOf key_of, BiasOf bias_of, float* cap_slopes) {
  const auto add_bias = [&](float weight) {
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = with_bias(scores[e], bias_of(e), weight);
  };
  // Never fused with the subtraction of the largest logit, which would then not cancel.
#pragma unroll
  for (int e = 0; e < N; ++e) scores[e] = __fmul_rn(scores[e], rules.scale);
  if (HAS_BIAS && rules.pre_scale_bias) add_bias(rules.pre_bias_scale);
  if (rules.softcap > 0.f) {
    const float inverse = __fdividef(1.f, rules.softcap);
    const auto cap = [&](auto tanh) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const float bent = tanh(scores[e] * inverse);
        scores[e] = rules.softcap * bent;
        if (cap_slopes) cap_slopes[e] = fmaf(-bent, bent, 1.f);
      }
    };
    // Most scores are far below the cap, and then need no exponential.
    float farthest = 0.f;
#pragma unroll
    for (int e = 0; e < N; ++e) farthest = fmaxf(farthest, fabsf(scores[e]));
    farthest * inverse < TANH_SERIES_REACH ? cap([](float x) { return tanh_series(x); }) : cap([](float x) { return fast_tanh(x); });
  }
  if (rules.alibi_slopes.data) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      // Along a row, the first term is shared and the second is a constant.
      scores[e] -= slope * fabsf(float(query_of(e).level_key - key_of(0)) - float(key_of(e) - key_of(0)));
    }
  }
  if (HAS_BIAS && !rules.pre_scale_bias) add_bias(1.f);
}

// The same, reading the bias as it goes, for keys below `bias_keys`.
template <int N, class QueryOf, class KeyOf>
__forceinline__ void adjust_scores(float (&scores)[N], const ScoreRules& rules, float slope, int bias_keys,
                                   QueryOf query_of, KeyOf key_of, float* cap_slopes = nullptr) {
  const auto bias_of = [&](int e) { return read_bias(rules, query_of(e), key_of(e), bias_keys); };
  adjust_scores(scores, rules, slope, query_of, key_of, bias_of, cap_slopes);
}

}  // namespace ok
