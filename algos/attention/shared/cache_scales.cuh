// The scales of a quantised cache that are on the device: one for all of it, one a head, or one a token and head.
#pragma once
#include "sequences.cuh"

namespace ok {

// [page or sequence, slot, head], broadcast. Null for none.
struct CacheScales {
  TensorRef k;
  TensorRef v;
};

enum ScaleKind { UNSCALED, BY_HEAD, BY_TOKEN };

__forceinline__ bool is_valid_scale(float scale) { return scale > 0.f && scale < infinity(); }

// A bad scale is reported and becomes NaN, which spoils what depends on it.
__forceinline__ float checked_scale(float scale, int sequence, const StreamState& state) {
  if (is_valid_scale(scale)) return scale;
  report(state, BAD_CACHE_SCALE, sequence);
  return not_a_number();
}

__forceinline__ float read_scale(const TensorRef& scales, int outer, int row, int head, int sequence,
                                 const StreamState& state) {
  return scales.data ? checked_scale(*element<float>(scales, outer, row, head), sequence, state) : 1.f;
}

}  // namespace ok
