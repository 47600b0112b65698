// A KV cache, linear or paged. Bad lengths and page numbers never lead out of bounds. Constants: IS_CYCLIC.
#pragma once
#include "sequences.cuh"

namespace ok {

// The keys or the values.
struct CacheSide {
  TensorRef tokens;  // [sequence or page, slot, head, channel]
  PageTable pages;   // with a page size of 0 if the cache is linear
  float scale;       // of quantised tokens
};

struct KVCache {
  CacheSide k;
  CacheSide v;
  TensorRef lengths;  // before the call; null if every sequence is full
  int batch;
  int kv_heads;
  int capacity;
  int longest;  // above the capacity only if the cache is cyclic
  int sink_tokens;
  bool allow_idle;
};

constexpr int IDLE = -1, MISFIT = -2;

__forceinline__ int length_before(const KVCache& cache, int sequence) {
  return cache.lengths.data ? *element<int>(cache.lengths, unsigned(sequence)) : cache.capacity;
}

// The length after the call. If it is negative, the sequence is skipped.
__forceinline__ int grown(const KVCache& cache, int before, int appended) {
  const int skipped = (before < 0) & cache.allow_idle ? IDLE : MISFIT;
  return (before < 0) | (before > cache.longest - appended) ? skipped : before + appended;
}

__forceinline__ int length_after(const KVCache& cache, int sequence, int appended) {
  return grown(cache, length_before(cache, sequence), appended);
}

__forceinline__ int slot_of(const KVCache& cache, int position) {
  if (!IS_CYCLIC || position < cache.capacity) return position;
  return cache.sink_tokens + unsigned(position - cache.sink_tokens) % unsigned(cache.capacity - cache.sink_tokens);
}

__forceinline__ TokenPlace find_place(const CacheSide& side, int sequence, int slot, const StreamState& state) {
  return side.pages.page_size ? find_paged_token(side.pages, sequence, slot, state) : TokenPlace{sequence, slot, true};
}

// Null for a bad page.
template <class Stored>
__forceinline__ Stored* find_cached(const CacheSide& side, int sequence, int slot, int head, const StreamState& state) {
  const TokenPlace place = find_place(side, sequence, slot, state);
  return place.valid ? element<Stored>(side.tokens, place.outer, place.row, head) : nullptr;
}

}  // namespace ok
