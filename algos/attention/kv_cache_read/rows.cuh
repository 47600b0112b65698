// A cache to dense keys, values and a mask, a warp a slot. Constants: Elem, KeyElem, ValueElem, HEAD_SIZE, VALUE_SIZE.
#include "../shared/cache_scales.cuh"
#include "../shared/cache_window.cuh"

using namespace ok;

struct Params {
  CacheWindow window;
  TensorRef k;
  TensorRef v;
  TensorRef mask;
  CacheScales scales;
  Draft draft;
  StreamState state;
};

// The newest token that was ever given this slot, or one past the end if none was.
__forceinline__ int position_in(const KVCache& cache, int slot, int length) {
  if (slot < cache.sink_tokens || slot >= length) return slot;
  const int ring = cache.capacity - cache.sink_tokens;
  return slot + (length - 1 - slot) / ring * ring;
}

// A slot that is not seen gives zeros, and one behind a bad beam, page or scale NaN.
template <class Stored, int SIZE>
__forceinline__ void copy_token(const Params& p, const CacheSide& side, const TensorRef& scales, const TensorRef& dense,
                                int sequence, int holder, int slot, bool is_seen) {
  const TokenPlace place = is_seen && holder >= 0 ? find_place(side, holder, slot, p.state) : TokenPlace{0, 0, false};
  for (int i = threadIdx.x % 32; i < p.window.cache.kv_heads * SIZE; i += 32) {
    const int head = i / SIZE, channel = i % SIZE;
    float value = is_seen ? not_a_number() : 0.f;
    if (place.valid) {
      value = to_float(*element<Stored>(side.tokens, place.outer, place.row, head, channel));
      value *= read_scale(scales, place.outer, place.row, head, sequence, p.state);
    }
    *element<Elem>(dense, sequence, slot, head, channel) = from_float<Elem>(value * side.scale);
  }
}

extern "C" __global__ void kv_cache_read_rows(const __grid_constant__ Params p) {
  const CacheWindow& window = p.window;
  const KVCache& cache = window.cache;
  const long long slots = static_cast<long long>(cache.batch) * cache.capacity;
  for (long long index = thread_in_grid() / 32; index < slots; index += threads_in_grid() / 32) {
    const int sequence = index / cache.capacity, slot = index % cache.capacity;
    const int length = length_after(cache, sequence, window.appended), position = position_in(cache, slot, length);
    if (length == MISFIT) report(p.state, BAD_CACHE_LENGTH, sequence);
    const bool is_seen = find_seen(window, length).has(position);
    const int holder = is_seen ? find_holder(window, sequence, length, position, slot) : sequence;
    if (holder < 0) report(p.state, BAD_BEAM, sequence);
    copy_token<KeyElem, HEAD_SIZE>(p, cache.k, p.scales.k, p.k, sequence, holder, slot, is_seen);
    copy_token<ValueElem, VALUE_SIZE>(p, cache.v, p.scales.v, p.v, sequence, holder, slot, is_seen);
    for (int row = threadIdx.x % 32; row < cache.kv_heads * window.group_size * window.queries; row += 32) {
      const int head = row / window.queries, query = row % window.queries;
      const Query own = describe_query(window, sequence, length, head, query);
      const CachedToken token{position, is_seen};
      float logit[1] = {0.f};
      const auto query_of = [&](int) { return own; };
      const auto token_of = [&](int) { return token; };
      to_masked_logits(logit, window, {1.f, 0.f}, query_of, token_of, false);
      if (HAS_DRAFT_MASK && is_seen) hide_by_draft(logit, window, p.draft, sequence, length, query_of, token_of);
      *element<float>(p.mask, sequence, head, query, slot) = length == MISFIT ? not_a_number() : logit[0];
    }
  }
}
