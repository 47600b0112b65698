// Bias, rotation and append of whole prompts, a block a token. Constants: SIDES, which is 1 for k alone.
#include "../shared/scaled_append.cuh"

using namespace ok;

struct Params {
  KVCache cache;
  NewTokens fresh;
  Sequences sequences;
  TensorRef out;  // null if unwanted, as is the next
  TensorRef seqlens_k;
  int heads;  // of out
  bool appends;
  CacheScales scales;
  Positions positions;
  StreamState state;
};

__forceinline__ void write_lengths(const Params& p) {
  report_bad_lengths(p.sequences, p.state, thread_in_grid(), threads_in_grid());
  for (long long b = thread_in_grid(); b < p.cache.batch; b += threads_in_grid()) {
    const Sequence span = find_sequence(p.sequences, b);
    const int length = length_after(p.cache, b, p.appends ? span.length : 0);
    if (length == MISFIT) report(p.state, BAD_CACHE_LENGTH, b);
    // A bad sequence gets a bad length, so that the attention that follows spoils it too.
    if (p.seqlens_k.data) *element<int>(p.seqlens_k, b) = length == MISFIT || !span.valid ? -1 : max(length, 0);
  }
}

__forceinline__ void process_token(const Params& p, int batch, int row) {
  const KVCache& cache = p.cache;
  const int sequence = p.sequences.packed ? find_owner(p.sequences, row) : batch;
  const Sequence span = cache.batch ? find_sequence(p.sequences, sequence) : Sequence{0, 0, true};
  const bool is_inside = row >= span.start && row < span.start + span.length;
  const int length = is_inside ? length_after(cache, sequence, p.appends ? span.length : 0) : IDLE;
  const int position = rotary_position(length, span.length, row - span.start);
  const NewToken token = length < 0 ? NewToken{batch, row, -1} : place_token(p.positions, batch, row, position);
  if (is_lost(token) && threadIdx.x == 0) report(p.state, BAD_POSITION, sequence);
  const float filler = length == MISFIT || !span.valid ? not_a_number() : 0.f;

  for (int item = threadIdx.x; item < p.heads * KEY_PARTS; item += blockDim.x) {
    const int head = item / KEY_PARTS;
    bias_and_rotate<HEAD_SIZE>(p.fresh.q, p.fresh.rotary, token, head, item % KEY_PARTS, [&](int channel, float value) {
      *element<Elem>(p.out, batch, row, head, channel) = from_float<Elem>(length < 0 ? filler : value);
    });
  }
  // In a cyclic cache, a long prompt's later tokens take the slots of its earlier ones.
  const bool is_kept = position < cache.sink_tokens || position >= length - cache.capacity + cache.sink_tokens;
  if (!p.appends || length < 0 || !is_kept) return;
  if constexpr (HAS_SCALES) {
    for (int item = threadIdx.x / 32; item < SIDES * cache.kv_heads; item += blockDim.x / 32) {
      append_head(cache, p.scales, p.fresh, sequence, position, token, item / SIDES, item % SIDES == 0, p.state);
    }
  } else {
    constexpr int PARTS = KEY_PARTS + (SIDES - 1) * VALUE_PARTS;
    for (int item = threadIdx.x; item < cache.kv_heads * PARTS; item += blockDim.x) {
      append_part(cache, p.fresh, sequence, position, token, item / PARTS, item % PARTS, p.state);
    }
  }
}

extern "C" __global__ void kv_cache_append_rows(const __grid_constant__ Params p) {
  write_lengths(p);
  const int rows = p.sequences.rows;
  const long long tokens = p.sequences.packed ? rows : static_cast<long long>(p.sequences.batch) * rows;
  for (long long index = blockIdx.x; index < tokens; index += gridDim.x) process_token(p, index / rows, index % rows);
}
