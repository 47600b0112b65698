// Appending to a cache that has scales on the device, a whole head at a time, since its scale may depend on all of it.
// Constants: KEY_SCALES and VALUE_SCALES, each a ScaleKind.
#pragma once
#include "cache_scales.cuh"
#include "new_tokens.cuh"

namespace ok {

constexpr bool HAS_SCALES = KEY_SCALES != UNSCALED || VALUE_SCALES != UNSCALED;

// Where one head of a new token goes.
template <class Stored, int KIND> struct HeadTarget {
  Stored* channels;
  long long stride;
  float* scale;
  float unit;  // the dtype's scale

  __forceinline__ HeadTarget(const CacheSide& side, const TensorRef& scales, const TokenPlace& place, int head)
      : channels(element<Stored>(side.tokens, place.outer, place.row, head)),
        stride(side.tokens.stride[3]),
        scale(element<float>(scales, place.outer, place.row, head)),
        unit(side.scale) {}

  __forceinline__ bool has_bad_scale() const { return KIND == BY_HEAD && !is_valid_scale(*scale); }

  // What the head is divided by. A token's own scale stores largest(), its largest magnitude, as the largest value, and
  // the thread that `writes` records it. The limits keep it valid for a head of zeros or with an infinity.
  template <class Largest>
  __forceinline__ float settle_divisor(const NewToken& token, bool writes, Largest largest) const {
    if constexpr (KIND == BY_TOKEN) {
      const float fitting = __fdiv_rn(largest(), __fmul_rn(is_same<Stored, qint8_t> ? 127.f : 448.f, unit));
      const float own = is_lost(token) ? not_a_number() : fminf(fmaxf(fitting, 0x1p-64f), 0x1p64f);
      if (writes) *scale = own;
      return __fmul_rn(own, unit);
    } else if constexpr (KIND == BY_HEAD) {
      return has_bad_scale() ? not_a_number() : __fmul_rn(*scale, unit);
    } else {
      return unit;
    }
  }
};

using KeyTarget = HeadTarget<KeyElem, KEY_SCALES>;
using ValueTarget = HeadTarget<ValueElem, VALUE_SCALES>;

// By a whole warp. It computes a head that gets its own scale twice, so that no head is too wide for the registers.
template <int SIZE, class Stored, int KIND>
__forceinline__ void store_head(const HeadTarget<Stored, KIND>& target, const TokenSource& source, const Rotary& rotary,
                                const NewToken& token, int head) {
  const auto for_each_channel = [&](auto visit) {
#pragma unroll 1
    for (int part = threadIdx.x % 32; part < ceil_div(SIZE, 4); part += 32) {
      bias_and_rotate<SIZE>(source, rotary, token, head, part, visit);
    }
  };
  const float divisor = target.settle_divisor(token, threadIdx.x % 32 == 0, [&] {
    float largest = 0.f;
    for_each_channel([&](int, float value) { largest = fmaxf(largest, fabsf(value)); });
    return lanes_max<32>(largest);
  });
  for_each_channel(
      [&](int channel, float value) { target.channels[channel * target.stride] = quantize<Stored>(value, divisor); });
}

// The key or the value of one head, at `position` in its sequence. By a whole warp.
__forceinline__ void append_head(const KVCache& cache, const CacheScales& scales, const NewTokens& fresh, int sequence,
                                 int position, const NewToken& token, int head, bool is_key, const StreamState& state) {
  const TokenPlace place = find_place(is_key ? cache.k : cache.v, sequence, slot_of(cache, position), state);
  if (!place.valid) return;
  if (is_key) {
    const KeyTarget target(cache.k, scales.k, place, head);
    if (target.has_bad_scale()) report(state, BAD_CACHE_SCALE, sequence);
    store_head<HEAD_SIZE>(target, fresh.k, fresh.rotary, token, head);
  } else {
    const ValueTarget target(cache.v, scales.v, place, head);
    if (target.has_bad_scale()) report(state, BAD_CACHE_SCALE, sequence);
    store_head<VALUE_SIZE>(target, fresh.v, fresh.rotary, unrotated(token), head);
  }
}

}  // namespace ok
