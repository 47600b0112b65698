// Warpgroup MMAs on tiles of bytes or of 16-bit floats. All 128 threads of a warpgroup call these together.
#pragma once
#include <oprkit/wgmma.cuh>
#include "problem.cuh"

namespace ok {

// sum = a * bᵀ over 32 bytes, plus the old sum if `adds`. A, B and ADDS name the operands that follow the sums.
#define OK_PRODUCT(N, KINDS, OPERANDS, ADDS, REST)                                                      \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N KINDS \
               " {" OK_NAMES_##N "}, " OPERANDS ", p" REST "; }"                                        \
               : OK_SUMS_##N                                                                            \
               : "l"(a), "l"(b), "r"(int(adds))                                                         \
               : "memory")
#define OK_PRODUCTS(SUM, N, ONE, ONE_KINDS, OTHER_KINDS, OPERANDS, ADDS, REST)                                  \
  __forceinline__ void start_product(SUM(&sum)[N / 2], unsigned long long a, unsigned long long b, bool adds) { \
    if constexpr (is_same<Elem, ONE>) {                                                                         \
      OK_PRODUCT(N, ONE_KINDS, OPERANDS, ADDS, REST);                                                           \
    } else {                                                                                                    \
      OK_PRODUCT(N, OTHER_KINDS, OPERANDS, ADDS, REST);                                                         \
    }                                                                                                           \
  }

#define OK_OF_FLOATS(N, OPERANDS, ADDS) \
  OK_PRODUCTS(float, N, float16_t, "k16.f32.f16.f16", "k16.f32.bf16.bf16", OPERANDS, ADDS, ", 1, 1, 0, 0")
OK_OF_FLOATS(64, "%32, %33", "%34")
OK_OF_FLOATS(128, "%64, %65", "%66")
OK_OF_FLOATS(160, "%80, %81", "%82")
OK_OF_FLOATS(192, "%96, %97", "%98")
OK_OF_FLOATS(256, "%128, %129", "%130")

// The register tables of wgmma_shapes.cuh, over integers.
#undef OK_FOUR
#define OK_FOUR(i) "+r"(sum[i]), "+r"(sum[i + 1]), "+r"(sum[i + 2]), "+r"(sum[i + 3])
#define OK_OF_BYTES(N, OPERANDS, ADDS) \
  OK_PRODUCTS(int, N, qint8_t, "k32.s32.s8.s8", "k32.s32.u8.s8", OPERANDS, ADDS, "")
OK_OF_BYTES(64, "%32, %33", "%34")
OK_OF_BYTES(128, "%64, %65", "%66")
OK_OF_BYTES(192, "%96, %97", "%98")
OK_OF_BYTES(256, "%128, %129", "%130")

// A matrix whose rows overlap: row r is the ROW_BYTES from word r on.
template <int ROWS, int ROW_BYTES> struct alignas(128) Strip {
  uint4 words[ROWS + ROW_BYTES / 16];
};

// Unswizzled, an operand is made of blocks of 8 rows by 16 bytes. Here those are 16 bytes apart along a row.
template <int M, int BYTES>
__forceinline__ unsigned long long describe_rows(const Strip<M, BYTES>& a, int first_row, int more_rows, int byte) {
  constexpr unsigned long long next_in_row = 16 >> 4, next_eight_rows = 128 >> 4;
  return (shared_address(a.words + first_row) >> 4 & 0x3fff) + more_rows + byte / 16 | next_in_row << 16 |
         next_eight_rows << 32;
}

// A strip whose rows have four words, the last of which comes from another run.
template <int ROWS> struct alignas(128) CutStrip {
  Strip<ROWS, 48> first;
  uint4 last[ROWS];
};

// The second product of a row has its third word, and then that of `last`.
template <int M>
__forceinline__ unsigned long long describe_rows(const CutStrip<M>& a, int first_row, int more_rows, int byte) {
  constexpr unsigned long long further = sizeof(a.first) / 16 - 3;  // than the word after the third
  return describe_rows(a.first, first_row, more_rows, byte) + (byte % sizeof(a) == 32 ? further << 16 : 0);
}

template <int M, int BYTES>
__forceinline__ unsigned long long describe_rows(const SwizzledTile<M, BYTES, BYTES>& a, int first_row, int more_rows,
                                                 int byte) {
  return describe_operand<M, BYTES>(a.slabs[0] + first_row * BYTES, more_rows * BYTES + byte);
}

// Starts sums[t] (+)= a[first_row + 64 t.., :] * b[s]ᵀ over STEPS values of s, each A_STEP bytes further into `a`.
template <int STEPS, int A_STEP, int TILES, class A, int N, int BYTES>
__forceinline__ void start_products(Sum (&sums)[TILES][N / 2], const A& a, int first_row,
                                    const SwizzledTile<N, BYTES, BYTES>* b, bool adds) {
  wgmma_fence();
#pragma unroll
  for (int term = 0; term < STEPS * BYTES; term += 32) {
    const int step = term / BYTES, byte = term % BYTES;
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      start_product(sums[t], describe_rows(a, first_row, 64 * t, step * A_STEP + byte),
                    describe_operand<N, BYTES>(b, step * sizeof(*b) + byte), adds || term > 0);
    }
  }
  wgmma_commit();
}

template <int N> __forceinline__ void pin(int (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Waits until at most PENDING calls of start_products are unfinished.
template <int PENDING, int TILES, int N> __forceinline__ void wait_for_products(Sum (&sums)[TILES][N]) {
  wgmma_wait<PENDING>();
#pragma unroll
  for (int t = 0; t < (PENDING == 0) * TILES; ++t) pin(sums[t]);
}

}  // namespace ok
