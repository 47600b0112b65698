// Four quantised bytes to two pairs of 16-bit floats, exactly, without their scale.
#pragma once
#include "numeric.cuh"

namespace ok {

struct WidePairs {
  unsigned even;  // bytes 0 and 2
  unsigned odd;   // bytes 1 and 3
};

// An int8 is its low seven bits minus its top bit. Each goes into the mantissa of a power of two, which then cancels.
template <class T> __forceinline__ unsigned widen_even_int8(unsigned word) {
  static_assert(is_half_float<T>, "widen gives float16 or bfloat16 elements");
  constexpr unsigned POWER = is_same<T, float16_t> ? 0x64006400u : 0x43004300u;
  const auto masked_or = [word](unsigned mask, unsigned bits) {
    asm("lop3.b32 %0, %1, %2, %0, 0xea;" : "+r"(bits) : "r"(word), "r"(mask));
    return bits;
  };
  unsigned low = masked_or(0x007f007fu, POWER), minus_top = masked_or(0x00800080u, POWER | 0x80008000u);
  if constexpr (is_same<T, float16_t>) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(low) : "r"(minus_top));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(low) : "r"(0x3f803f80u), "r"(minus_top));
  }
  return low;
}

template <class T> __forceinline__ WidePairs widen(unsigned word, qint8_t) {
  return {widen_even_int8<T>(word), widen_even_int8<T>(word >> 8)};
}

template <class T> __forceinline__ WidePairs widen(unsigned word, qfloat8_t) {
  static_assert(is_half_float<T>, "widen gives float16 or bfloat16 elements");
#if __CUDA_ARCH__ >= 890
  unsigned low, high;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(low), "=r"(high)
      : "r"(is_same<T, float16_t> ? __byte_perm(word, 0, 0x3120) : word));
  if constexpr (is_same<T, float16_t>) return {low, high};
  // Three bits of mantissa survive truncation.
  const auto bits = [](unsigned half) {
    return __float_as_uint(to_float(float16_t{static_cast<unsigned short>(half)}));
  };
  return {__byte_perm(bits(low), bits(high), 0x7632), __byte_perm(bits(low >> 16), bits(high >> 16), 0x7632)};
#else
  const auto at = [word](int byte) { return to_float(qfloat8_t{static_cast<unsigned char>(word >> 8 * byte)}); };
  return {pack_pair<T>(at(0), at(2)), pack_pair<T>(at(1), at(3))};
#endif
}

// The same with bytes 0 and 1 in `x`.
template <class T, class Narrow> __forceinline__ uint2 widen_in_order(unsigned word, Narrow) {
#if __CUDA_ARCH__ >= 890
  if constexpr (is_same<T, float16_t> && is_same<Narrow, qfloat8_t>) {
    uint2 pairs;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
    return pairs;
  }
#endif
  const WidePairs pairs = widen<T>(__byte_perm(word, 0, 0x3120), Narrow{});
  return {pairs.even, pairs.odd};
}

}  // namespace ok
