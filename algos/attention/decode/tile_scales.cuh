// The scales on the device, as a warp of split_kv.cuh meets them. Constants: KEY_SCALES, VALUE_SCALES, BLOCK_HEADS.
#pragma once
#include "../shared/cache_scales.cuh"
#include <oprkit/mma.cuh>

namespace ok {

constexpr bool HAS_TOKEN_SCALES = KEY_SCALES == BY_TOKEN || VALUE_SCALES == BY_TOKEN;

// Those of a tile's tokens, which travel through the ring with it. It is a base class, so as to take no room if absent.
template <bool IS_PRESENT> class TileScales {
 public:
  __forceinline__ void start_load(const CacheScales&, int, int, int, bool) {}
  __forceinline__ bool has_bad_scale() const { return false; }
  __forceinline__ float key_scale(int) const { return 1.f; }
  __forceinline__ float value_scale(int) const { return 1.f; }
};

template <> class TileScales<true> {
 public:
  // Lanes 0 to 15 give the places of the keys, and the others those of the values. A token that is not there gets 1.
  __forceinline__ void start_load(const CacheScales& scales, int outer, int row, int head, bool is_there) {
    const bool is_key = threadIdx.x % 32 < 16;
    float* const target = &scales_[own_head()][threadIdx.x % 32];
    if (is_there && (is_key ? KEY_SCALES : VALUE_SCALES) == BY_TOKEN) {
      const float* const source = element<float>(is_key ? scales.k : scales.v, outer, row, head);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
    } else {
      *target = 1.f;
    }
  }

  // Each lane answers for one of them.
  __forceinline__ bool has_bad_scale() const { return !is_valid_scale(scales_[own_head()][threadIdx.x % 32]); }
  __forceinline__ float key_scale(int token) const { return KEY_SCALES == BY_TOKEN ? scales_[own_head()][token] : 1.f; }
  __forceinline__ float value_scale(int token) const {
    return VALUE_SCALES == BY_TOKEN ? scales_[own_head()][16 + token] : 1.f;
  }

 private:
  static __forceinline__ int own_head() { return threadIdx.x / 32 % BLOCK_HEADS; }

  float scales_[BLOCK_HEADS][32];
};

// Those of a whole head, or 1.
struct HeadScales {
  float key;
  float value;

  __forceinline__ HeadScales(const CacheScales& scales, int head)
      : key(KEY_SCALES == BY_HEAD ? *element<float>(scales.k, 0, 0, head) : 1.f),
        value(VALUE_SCALES == BY_HEAD ? *element<float>(scales.v, 0, 0, head) : 1.f) {}

  __forceinline__ bool are_valid() const { return is_valid_scale(key) && is_valid_scale(value); }
};

}  // namespace ok
