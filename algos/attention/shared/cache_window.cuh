// Which of a cache's tokens the newest queries see, and what is added to their scores. Constants: HAS_BIAS, BiasElem.
#pragma once
#include "kv_cache.cuh"
#include "scores.cuh"

namespace ok {

struct CacheWindow {
  KVCache cache;
  TensorRef bias;          // [batch, head, query, slot]
  TensorRef alibi_slopes;  // [batch, head]
  TensorRef beams;         // [batch / beam_width, beam_width, slot]
  int beam_width;          // 0 without beams
  int queries;
  int appended;    // `queries` or 0
  int group_size;  // query heads that share a KV head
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
  __forceinline__ bool has(int position) const { return position < sinks || (position >= sinks + gap && position < length); }
};

// `length` is from length_after.
__forceinline__ SeenTokens find_seen(const CacheWindow& window, int length) {
  const int begin = max(length - window.queries - window.keys_before, 0), sinks = min(window.cache.sink_tokens, begin);
  return {max(length, 0), sinks, begin - sinks};
}

// The sequence whose cache holds a token: with beams an ancestor's, except for the new tokens. Negative for a bad beam.
__forceinline__ int find_holder(const CacheWindow& window, int sequence, int length, int position, int slot) {
  if (!window.beam_width || position >= length - window.appended) return sequence;
  const int own_beam = sequence % window.beam_width;
  const int beam = *element<int>(window.beams, sequence / window.beam_width, own_beam, slot);
  return beam >= 0 && beam < window.beam_width ? sequence - own_beam + beam : -1;
}

struct CacheQuery {
  int position;
  float slope;
  const BiasElem* bias;
};

__forceinline__ CacheQuery describe_query(const CacheWindow& window, int sequence, int length, int head, int query) {
  return {length - window.queries + query,
          window.alibi_slopes.data ? *element<float>(window.alibi_slopes, sequence, head) : 0.f,
          element<BiasElem>(window.bias, sequence, head, query)};
}

// Adds ALiBi and the bias to a score, or hides it. `is_seen` is false for a position outside SeenTokens.
__forceinline__ float mask_logit(float score, const CacheWindow& window, const CacheQuery& query, int position,
                                 bool is_seen) {
  const int age = query.position - position;
  const bool visible =
      is_seen && -age <= window.keys_after && (age <= window.keys_before || position < window.cache.sink_tokens);
  if (window.alibi_slopes.data) score -= query.slope * abs(age);
  if (HAS_BIAS && visible) score = with_bias(score, query.bias[slot_of(window.cache, position) * window.bias.stride[3]], 1.f);
  return visible ? score : minus_infinity();
}

}  // namespace ok
