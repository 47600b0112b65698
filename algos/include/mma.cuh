// sm_80 building blocks: asynchronous copies, matrix loads, and the warp-wide MMA.
#pragma once
#include "numeric.cuh"

namespace ok {

__forceinline__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers and branches.
__forceinline__ int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

// Copies 16 bytes, or writes zeros without reading.
__forceinline__ void copy_async(void* target, const void* source, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(16 * read)
               : "memory");
}

// The same for 16 or 8 bytes that are read only once, so that they push nothing else out of L2.
template <int BYTES> __forceinline__ void stream_async(void* target, const void* source, bool read) {
  const unsigned address = shared_address(target), size = read ? BYTES : 0;
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(source),
                 "r"(size), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 8, %2, %3;" ::"r"(address), "l"(source),
                 "r"(size), "l"(policy)
                 : "memory");
  }
}

__forceinline__ void prefetch_line(unsigned long long address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8x8 matrices of 16-bit values. Lane l passes the address of row l % 8 of matrix l / 8.
__forceinline__ void load_matrices(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

__forceinline__ void load_matrices_transposed(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// An 8x8 matrix of 16-bit values, held as load_matrices leaves it.
__forceinline__ unsigned transpose_matrix(unsigned pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The terms that one mma or wgmma instruction sums: 32 bytes of each row.
template <class T> constexpr int mma_depth = 32 / bytes_of<T>;

// sum[16 x 8] += a[16 x 16] * b[16 x 8]
template <class T> __forceinline__ void mma(float* sum, const unsigned* a, unsigned b0, unsigned b1) {
  static_assert(is_half_float<T>, "mma takes float16 or bfloat16 elements");
#define OK_MMA(TYPE)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "              \
      "{%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, float16_t>) {
    OK_MMA("f16");
  } else {
    OK_MMA("bf16");
  }
#undef OK_MMA
}

}  // namespace ok
