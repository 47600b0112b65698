// Products of float32 matrices on the tensor cores of sm_80 and later, as accurate as float32's own. Each operand is
// the sum of two TF32 numbers, and the three products that count are taken. An infinite operand gives NaN.
#pragma once
#include "numeric.cuh"

namespace ok {

template <int N> struct Tf32Parts {
  unsigned high[N];
  unsigned low[N];

  // `high` is rounded to nearest, so that `low` has either sign, and what the instruction drops of it averages out.
  __forceinline__ Tf32Parts(const unsigned (&floats)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      high[i] = floats[i] + 0x1000 & 0xffffe000;
      low[i] = __float_as_uint(__uint_as_float(floats[i]) - __uint_as_float(high[i]));
    }
  }
};

// sum[16 x 8] += a[16 x 8] * b[8 x 8]
__forceinline__ void mma_tf32(float* sum, const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sum[16 x N] += a[16 x DEPTH] * b. `read_a(fragment, term)` gives the bits of a's 8 terms from `term` on, and
// `read_b(fragment, term, column)` those of two of b's tiles, side by side.
// Tensor cores round their sums towards zero. So DEPTH should be short, and the long sum is kept out of them.
// A product that is TURNED has the very bits of the one with a and b swapped.
template <int N, int DEPTH, bool TURNED = false, class ReadA, class ReadB>
__forceinline__ void add_float_product(float* sum, ReadA read_a, ReadB read_b) {
  float large[N / 2] = {}, small[N / 2] = {};
#pragma unroll
  for (int term = 0; term < DEPTH; term += 8) {
    unsigned fragment[4];
    read_a(fragment, term);
    const Tf32Parts a(fragment);
#pragma unroll
    for (int column = 0; column < N; column += 16) {
      read_b(fragment, term, column);
      const Tf32Parts b(fragment);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const int at = column / 2 + 4 * tile;
        mma_tf32(small + at, TURNED ? a.high : a.low, (TURNED ? b.low : b.high) + 2 * tile);
        mma_tf32(large + at, a.high, b.high + 2 * tile);
        mma_tf32(small + at, TURNED ? a.low : a.high, (TURNED ? b.high : b.low) + 2 * tile);
      }
    }
  }
#pragma unroll
  for (int e = 0; e < N / 2; ++e) sum[e] += large[e] + small[e];
}

}  // namespace ok
