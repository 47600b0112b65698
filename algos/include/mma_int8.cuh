// The warp-wide MMA on int8. Byte for byte, its fragments are laid out as those of 16-bit floats are.
#pragma once
#include "mma.cuh"

namespace ok {

// sum[16 x 8] += a[16 x 32] * b[32 x 8], of elements A and B
template <class A, class B = qint8_t> __forceinline__ void mma(int* sum, const unsigned* a, unsigned b0, unsigned b1) {
#define OK_MMA(TYPES)                                                        \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPES                         \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<A, qint8_t> && is_same<B, qint8_t>) {
    OK_MMA("s8.s8");
  } else if constexpr (is_same<A, quint8_t> && is_same<B, qint8_t>) {
    OK_MMA("u8.s8");
  } else {
    static_assert(is_same<A, qint8_t> && is_same<B, quint8_t>,
                  "mma with integer sums takes int8, and uint8 on one side");
    OK_MMA("s8.u8");
  }
#undef OK_MMA
}

}  // namespace ok
