// The steps of an epilogue that need not round as `naive` does. Constants: NONLINEARITY.
#pragma once
#include "problem.cuh"

namespace ok {

// A nonlinearity that commutes with scaling is applied to steps of dst, and the others to real values.
constexpr bool IN_STEPS = NONLINEARITY == IDENTITY || NONLINEARITY == RELU;

// Only floats can bring a NaN, which then passes through.
__forceinline__ float activate_quickly(float x) {
  if constexpr (NONLINEARITY == SIGMOID) return __fdividef(1.f, 1.f + fast_exp2(-LOG2_E * x));
  return NONLINEARITY == RELU && is_same<Elem, qint8_t> ? fmaxf(x, 0.f) : activate(x, NONLINEARITY);
}

// Through the mantissa of 2^23, as the conversion from a byte runs at an eighth of the rate.
__forceinline__ float byte_of(unsigned word, int i) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7440 + i)) - (0x1p23f + 128.f);
}

// To nearest, ties to even, saturating.
__forceinline__ unsigned pack_int8(const float (&x)[4]) {
  unsigned high, word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(__float2int_rn(x[3])), "r"(__float2int_rn(x[2])));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(__float2int_rn(x[1])), "r"(__float2int_rn(x[0])), "r"(high));
  return word;
}

}  // namespace ok
