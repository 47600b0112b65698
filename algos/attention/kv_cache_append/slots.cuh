// Bias, rotation and append of tokens whose slots are given, a block a token and a group of lanes a head.
// Constants: SlotElem, SIDES (1 for k alone), IS_WIDE, and LANES, which is 32 unless IS_WIDE.
#include <oprkit/early_start.cuh>
#include "wide_head.cuh"

using namespace ok;

struct Params {
  CacheSide k;
  CacheSide v;
  CacheScales scales;
  NewTokens fresh;
  Positions positions;
  TensorRef slots;  // [batch, token]
  TensorRef out;    // null if unwanted
  int rows;         // along the token axis
  int heads;        // of out
  int kv_heads;
  int page_size;
  long long slot_count;
  StreamState state;
};

constexpr int SKIPPED = -1;

// A head of any size and strides, by a whole warp.
template <int SIZE> struct StridedHead {
  const TokenSource& source;
  const Rotary& rotary;
  const NewToken token;
  int head;

  __forceinline__ void store(Elem* channels, long long stride) const {
    for (int part = threadIdx.x % 32; part < ceil_div(SIZE, 4); part += 32) {
      bias_and_rotate<SIZE>(source, rotary, token, head, part,
                            [&](int channel, float value) { channels[channel * stride] = from_float<Elem>(value); });
    }
  }

  template <class Target> __forceinline__ void store(const Target& target) const {
    store_head<SIZE>(target, source, rotary, token, head);
  }
};

template <int SIZE> using NewHead = Choose<IS_WIDE, WideHead<SIZE>, StridedHead<SIZE>>;

template <int SIZE, class Target>
__forceinline__ void append_to_slot(const Params& p, const CacheSide& side, const TensorRef& scales,
                                    const TokenSource& source, const NewToken& token, int head, long long slot) {
  // Its loads do not wait for the slot's.
  const NewHead<SIZE> values{source, p.fresh.rotary, token, head};
  if (slot < 0 || slot >= p.slot_count) return;
  const int page = static_cast<unsigned long long>(slot) / unsigned(p.page_size);
  const Target target(side, scales, {page, int(slot - static_cast<long long>(page) * p.page_size), true}, head);
  if (target.has_bad_scale()) report(p.state, BAD_SLOT, blockIdx.x);
  values.store(target);
}

extern "C" __global__ void kv_cache_append_slots(const __grid_constant__ Params p) {
  const int batch = blockIdx.x / unsigned(p.rows), row = blockIdx.x - batch * p.rows;
  wait_for_previous_kernel();
  const long long slot = *element<SlotElem>(p.slots, batch, row);
  const NewToken token = place_token(p.positions, batch, row, -1);
  for (int item = threadIdx.x / LANES; item < 2 * p.kv_heads + p.heads; item += blockDim.x / LANES) {
    if (item < p.kv_heads) {
      append_to_slot<HEAD_SIZE, KeyTarget>(p, p.k, p.scales.k, p.fresh.k, token, item, slot);
    } else if (item < 2 * p.kv_heads) {
      if (SIDES == 2) {
        append_to_slot<VALUE_SIZE, ValueTarget>(p, p.v, p.scales.v, p.fresh.v, unrotated(token), item - p.kv_heads,
                                                slot);
      }
    } else {
      const int head = item - 2 * p.kv_heads;
      NewHead<HEAD_SIZE>{p.fresh.q, p.fresh.rotary, token, head}.store(element<Elem>(p.out, batch, row, head),
                                                                       p.out.stride[3]);
    }
  }
  const bool uses_position = slot != SKIPPED || p.heads;
  const bool is_bad = slot < SKIPPED || slot >= p.slot_count || (uses_position && is_lost(token));
  if (is_bad && threadIdx.x == 0) report(p.state, BAD_SLOT, blockIdx.x);
}
