// Real values to an element type. Quantised types saturate.
#pragma once
#include "numeric.cuh"

namespace ok {

// To nearest, ties to even. In software, because sm_80 has no such conversion.
__forceinline__ qfloat8_t to_e4m3(float x) {
  const unsigned sign = __float_as_uint(x) >> 24 & 0x80u;
  const float size = fminf(fabsf(x), 448.f);
  const unsigned bits = __float_as_uint(size);
  const unsigned normal = ((bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20) - (120u << 3);
  const unsigned magnitude = x != x ? 0x7fu : size < 0x1p-6f ? __float2uint_rn(size * 0x1p9f) : normal;
  return {static_cast<unsigned char>(sign | magnitude)};
}

template <class Stored> __forceinline__ Stored quantize(float x, float scale) {
  if constexpr (is_same<Stored, qint8_t>) {
    return min(max(__float2int_rz(roundf(__fdiv_rn(x, scale))), -128), 127);  // NaN becomes 0
  } else if constexpr (is_same<Stored, qint32_t>) {
    return __float2int_rz(roundf(__fdiv_rn(x, scale)));
  } else if constexpr (is_same<Stored, qfloat8_t>) {
    return to_e4m3(__fdiv_rn(x, scale));
  } else {
    return from_float<Stored>(x);
  }
}

}  // namespace ok
