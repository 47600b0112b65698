// Which of a cache's tokens the newest queries see, and the score policy on them.
// Constants: HAS_BEAMS, HAS_BIAS, BiasElem, HAS_DRAFT_MASK.
#pragma once
#include "key_blocks.cuh"
#include "kv_cache.cuh"

namespace ok {

struct CacheWindow {
  KVCache cache;
  TensorRef bias;          // [batch, head, query, slot]
  TensorRef alibi_slopes;  // [batch, head]
  TensorRef beams;         // [batch / beam_width, beam_width, slot]
  int beam_width;          // 0 without beams
  int queries;
  int appended;     // `queries` or 0
  int group_size;   // query heads that share a KV head
  int keys_before;  // large when unbounded
  int keys_after;
};

// The tokens that some query of a sequence sees, numbered without the gap between the sink tokens and the window.
struct SeenTokens {
  int length;
  int sinks;
  int gap;

  __forceinline__ int count() const { return length - gap; }
  __forceinline__ int position(int index) const { return index < sinks ? index : index + gap; }
  __forceinline__ bool has(int position) const {
    return position < sinks || (position >= sinks + gap && position < length);
  }
};

// `length` is from length_after.
__forceinline__ SeenTokens find_seen(const CacheWindow& window, int length) {
  const int begin = max(length - window.queries - window.keys_before, 0), sinks = min(window.cache.sink_tokens, begin);
  return {max(length, 0), sinks, begin - sinks};
}

// The sequence whose cache holds a token: with beams an ancestor's, except for the new tokens. Negative for a bad beam.
__forceinline__ int find_holder(const CacheWindow& window, int sequence, int length, int position, int slot) {
  if (!HAS_BEAMS || position >= length - window.appended) return sequence;
  const int own_beam = sequence % window.beam_width;
  const int beam = *element<int>(window.beams, sequence / window.beam_width, own_beam, slot);
  return beam >= 0 && beam < window.beam_width ? sequence - own_beam + beam : -1;
}

struct ScoreScaling {
  float scale;  // includes that of quantised keys
  float softcap;
};

// The queries are a sequence's last tokens, and a key's index is its position.
__forceinline__ ScoreRules rules_of(const CacheWindow& window, const ScoreScaling& scaling = {1.f, 0.f}) {
  ScoreRules rules = {};
  rules.bias = window.bias, rules.alibi_slopes = window.alibi_slopes;
  rules.scale = scaling.scale, rules.softcap = scaling.softcap;
  rules.keys_before = window.keys_before, rules.keys_after = window.keys_after, rules.bottom_right = true;
  return rules;
}

__forceinline__ Query describe_query(const CacheWindow& window, int sequence, int length, int head, int query) {
  return ScorePolicy(rules_of(window), sequence, head, window.queries, length).query(query);
}

struct CachedToken {
  int position;
  bool is_seen;  // among SeenTokens
};

// Turns products into logits in place, and hides those that their queries do not see. The bias goes by slot, and every
// other rule by position. `are_all_seen` promises that every token is seen.
template <int N, class QueryOf, class TokenOf>
__forceinline__ void to_masked_logits(float (&scores)[N], const CacheWindow& window, const ScoreScaling& scaling,
                                      QueryOf query_of, TokenOf token_of, bool are_all_seen) {
  const ScoreRules rules = rules_of(window, scaling);
  const auto position_of = [&](int e) { return token_of(e).position; };
  const auto is_visible = [&](int e) {
    // Apart from the &&, which would cost a branch a score.
    const bool is_in_band = ScorePolicy::is_in_band(rules, query_of(e), position_of(e), window.cache.sink_tokens);
    return token_of(e).is_seen && is_in_band;
  };
  const auto bias_of = [&](int e) {
    return is_visible(e) ? ScorePolicy::read_bias(rules, query_of(e), slot_of(window.cache, position_of(e)))
                         : BiasElem{};
  };
  ScorePolicy::scale_and_cap<false>(scores, rules, bias_of, nullptr);
  // A single query sees all of SeenTokens.
  const bool is_plain = !ScorePolicy::has_terms(rules) && window.queries == 1;
  if (is_plain && are_all_seen) return;
  ScorePolicy::add_terms<false>(scores, rules, query_of, position_of, bias_of);
#pragma unroll
  for (int e = 0; e < N; ++e) scores[e] = is_visible(e) ? scores[e] : minus_infinity();
}

struct Draft {
  TensorRef mask;  // [batch, query, key], over the last tokens
  int tokens;      // its side
};

// After to_masked_logits, on a window that is not causal while the draft's mask holds.
template <int N, class QueryOf, class TokenOf>
__forceinline__ void hide_by_draft(float (&scores)[N], const CacheWindow& window, const Draft& draft, int sequence,
                                   int length, QueryOf query_of, TokenOf token_of) {
  ScoreRules rules = rules_of(window);
  rules.draft_mask = draft.mask, rules.draft_tokens = draft.tokens;
  const ScorePolicy policy(rules, sequence, 0, window.queries, length);
#pragma unroll
  for (int e = 0; e < N; ++e) {
    const int query = query_of(e).level_key - (length - window.queries);
    if (policy.draft_hides(query, token_of(e).position)) scores[e] = minus_infinity();
  }
}

}  // namespace ok
