// sm_90a warpgroup MMAs on swizzled tiles of 16-bit values. All 128 threads of a warpgroup call these together.
#pragma once
#include "tma.cuh"
#include "wgmma_shapes.cuh"

namespace ok {

// Stops the compiler from moving uses of registers across the MMAs that own them.
template <int N> __forceinline__ void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N> __forceinline__ void pin(unsigned (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

__forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING products are unfinished.
template <int PENDING> __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// `sum` belongs to the newest one that then is finished.
template <int PENDING, int N> __forceinline__ void wgmma_wait(float (&sum)[N]) {
  wgmma_wait<PENDING>();
  pin(sum);
}

// Describes an operand that starts `offset` bytes into a tile. Only the low word varies at run time.
template <int ROWS, int SLAB_BYTES> __forceinline__ unsigned long long describe_operand(const void* tile, int offset) {
  constexpr unsigned next_slab = ROWS * SLAB_BYTES, next_eight_rows = 8 * SLAB_BYTES;
  constexpr unsigned high = next_eight_rows >> 4 | (SLAB_BYTES == 128 ? 1u : 2u) << 30;
  const unsigned low = shared_address(tile) >> 4 & 0x3fff | next_slab >> 4 << 16;
  // In C++ this becomes a 64-bit sum, which is hoisted out of loops and takes two registers for each MMA.
  unsigned long long descriptor;
  asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
               : "=l"(descriptor)
               : "r"(low), "r"(offset >> 4), "n"(high));
  return descriptor;
}

// Starts sum[64 x 2 SUMS] = a[first_row.., :DEPTH] * b[:2 SUMS, :DEPTH]ᵀ, or with ADDS adds that to it.
template <class T, int DEPTH, bool ADDS = false, int M, int N, int A_BYTES, int B_BYTES, int SLAB_BYTES, int SUMS>
__forceinline__ void start_product_nt(float (&sum)[SUMS], const SwizzledTile<M, A_BYTES, SLAB_BYTES>& a, int first_row,
                                      const SwizzledTile<N, B_BYTES, SLAB_BYTES>& b) {
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < DEPTH * bytes_of<T>; byte += mma_depth<T> * bytes_of<T>) {
    const int slab = byte / SLAB_BYTES, within = byte % SLAB_BYTES;
    const auto from_a =
        describe_operand<M, SLAB_BYTES>(a.slabs[0] + first_row * SLAB_BYTES, slab * M * SLAB_BYTES + within);
    const auto from_b = describe_operand<N, SLAB_BYTES>(&b, slab * N * SLAB_BYTES + within);
    if (byte == 0) {
      Wgmma<2 * SUMS>::template shared_a<T, ADDS>(sum, from_a, from_b);
    } else {
      Wgmma<2 * SUMS>::template shared_a<T, true>(sum, from_a, from_b);
    }
  }
  wgmma_commit();
}

// The same with `a` in registers, where `read_rows` put it.
template <class T, int DEPTH, bool ADDS = false, int PAIRS, int N, int B_BYTES, int SLAB_BYTES, int SUMS>
__forceinline__ void start_product_nt(float (&sum)[SUMS], const unsigned (&a)[PAIRS],
                                      const SwizzledTile<N, B_BYTES, SLAB_BYTES>& b) {
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < DEPTH * bytes_of<T>; byte += mma_depth<T> * bytes_of<T>) {
    const auto from_b = describe_operand<N, SLAB_BYTES>(&b, byte / SLAB_BYTES * N * SLAB_BYTES + byte % SLAB_BYTES);
    if (byte == 0) {
      Wgmma<2 * SUMS>::template register_a<T, ADDS, false>(sum, a, from_b);
    } else {
      Wgmma<2 * SUMS>::template register_a<T, true, false>(sum, a + byte / 8, from_b);
    }
  }
  wgmma_commit();
}

// Starts sum[64 x N] += a[64 x DEPTH] * b, where `a` is an earlier sum packed in pairs.
template <class T, int DEPTH, int B_BYTES, int SLAB_BYTES>
__forceinline__ void start_product_nn(float (&sum)[B_BYTES / bytes_of<T> / 2], unsigned (&a)[DEPTH / 4],
                                      const SwizzledTile<DEPTH, B_BYTES, SLAB_BYTES>& b) {
  pin(sum);
  pin(a);
  wgmma_fence();
#pragma unroll
  for (int row = 0; row < DEPTH; row += mma_depth<T>) {
    const auto from_b = describe_operand<DEPTH, SLAB_BYTES>(&b, row * SLAB_BYTES);
    Wgmma<B_BYTES / bytes_of<T>>::template register_a<T>(sum, a + row / 4, from_b);
  }
  wgmma_commit();
}

// The same, 128 columns an instruction. ptxas fits each into the registers that a thread starts with, which in a block
// of 512 threads are too few for a wider one.
template <class T, int DEPTH, int B_BYTES, int SLAB_BYTES>
__forceinline__ void start_product_nn_in_two(float (&sum)[B_BYTES / bytes_of<T> / 2], unsigned (&a)[DEPTH / 4],
                                             const SwizzledTile<DEPTH, B_BYTES, SLAB_BYTES>& b) {
  constexpr int REST = B_BYTES / bytes_of<T> - 128;
  pin(sum);
  pin(a);
  wgmma_fence();
#pragma unroll
  for (int row = 0; row < DEPTH; row += mma_depth<T>) {
    const auto from = [&](int column) {
      return describe_operand<DEPTH, SLAB_BYTES>(&b, column * bytes_of<T> * DEPTH + row * SLAB_BYTES);
    };
    Wgmma<128>::template register_a<T>(reinterpret_cast<float (&)[64]>(sum), a + row / 4, from(0));
    Wgmma<REST>::template register_a<T>(reinterpret_cast<float (&)[REST / 2]>(sum[64]), a + row / 4, from(128));
  }
  wgmma_commit();
}

// Starts sum[64 x 64] = aᵀ * b, of one slab of each.
template <class T, int DEPTH, int A_BYTES, int B_BYTES>
__forceinline__ void start_product_tn(float (&sum)[32], const SwizzledTile<DEPTH, A_BYTES, 128>& a, int a_slab,
                                      const SwizzledTile<DEPTH, B_BYTES, 128>& b, int b_slab) {
  wgmma_fence();
#pragma unroll
  for (int row = 0; row < DEPTH; row += mma_depth<T>) {
    const auto from_a = describe_operand<DEPTH, 128>(a.slabs[a_slab], row * 128);
    const auto from_b = describe_operand<DEPTH, 128>(b.slabs[b_slab], row * 128);
    if (row == 0) {
      Wgmma<64>::template shared_a<T, false, true, true>(sum, from_a, from_b);
    } else {
      Wgmma<64>::template shared_a<T, true, true, true>(sum, from_a, from_b);
    }
  }
  wgmma_commit();
}

}  // namespace ok
