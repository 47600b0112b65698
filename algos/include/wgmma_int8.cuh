// sm_90a warpgroup MMAs on swizzled tiles of int8. All 128 threads of a warpgroup call these together.
#pragma once
#include "wgmma.cuh"

namespace ok {

// The register tables of wgmma_shapes.cuh, over integers.
#undef OK_FOUR
#define OK_FOUR(i) "+r"(sum[i]), "+r"(sum[i + 1]), "+r"(sum[i + 2]), "+r"(sum[i + 3])

// sum = a * bᵀ over 32 bytes, plus the old sum if `adds`. A, B and ADDS name the operands that follow the sums.
#define OK_WGMMA_INT8(N, A, B, ADDS)                                                                                \
  __forceinline__ void wgmma_int8(int (&sum)[N / 2], unsigned long long a, unsigned long long b, bool adds) {       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N                 \
                 "k32.s32.s8.s8 {" OK_NAMES_##N "}, " A ", " B ", p; }"                                             \
                 : OK_SUMS_##N : "l"(a), "l"(b), "r"(int(adds)) : "memory");                                        \
  }

OK_WGMMA_INT8(64, "%32", "%33", "%34")
OK_WGMMA_INT8(128, "%64", "%65", "%66")
OK_WGMMA_INT8(256, "%128", "%129", "%130")

// A matrix whose rows overlap: row r is the ROW_BYTES from word r on.
template <int ROWS, int ROW_BYTES> struct alignas(128) Strip {
  uint4 words[ROWS + ROW_BYTES / 16];
};

// Unswizzled, an operand is made of blocks of 8 rows by 16 bytes. Here those are 16 bytes apart along a row.
template <int M, int BYTES>
__forceinline__ unsigned long long describe_rows(const Strip<M, BYTES>& a, int first_row, int more_rows, int byte) {
  constexpr unsigned long long next_in_row = 16 >> 4, next_eight_rows = 128 >> 4;
  return (shared_address(a.words + first_row) >> 4 & 0x3fff) + more_rows + byte / 16 | next_in_row << 16 | next_eight_rows << 32;
}

template <int M, int BYTES>
__forceinline__ unsigned long long describe_rows(const SwizzledTile<M, BYTES, BYTES>& a, int first_row, int more_rows, int byte) {
  return describe_operand<M, BYTES>(a.slabs[0] + first_row * BYTES, more_rows * BYTES + byte);
}

// Starts sums[t] (+)= a[first_row + 64 t.., :] * b[s]ᵀ over STEPS values of s, each A_STEP bytes further into `a`.
template <int STEPS, int A_STEP, int TILES, class A, int N, int BYTES>
__forceinline__ void start_int8_products(int (&sums)[TILES][N / 2], const A& a, int first_row,
                                         const SwizzledTile<N, BYTES, BYTES>* b, bool adds) {
  wgmma_fence();
#pragma unroll
  for (int term = 0; term < STEPS * BYTES; term += 32) {
    const int step = term / BYTES, byte = term % BYTES;
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      wgmma_int8(sums[t], describe_rows(a, first_row, 64 * t, step * A_STEP + byte),
                 describe_operand<N, BYTES>(b, step * sizeof(*b) + byte), adds || term > 0);
    }
  }
  wgmma_commit();
}

// Waits until at most PENDING calls of start_int8_products are unfinished.
template <int PENDING, int TILES, int N> __forceinline__ void wgmma_wait_int8(int (&sums)[TILES][N]) {
  wgmma_wait<PENDING>();
#pragma unroll
  for (int i = 0; i < (PENDING == 0) * TILES * N; ++i) asm volatile("" : "+r"(sums[i / N][i % N])::"memory");
}

}  // namespace ok
