// sm_90 bulk tensor copies, and the swizzled tiles in shared memory that they fill.
#pragma once
#include "params.cuh"
#include "pipeline.cuh"

namespace ok {

// A box's first element along the three outer axes of a four-axis tensor map.
struct BoxCorner {
  int at[3];
};

__forceinline__ void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// What a copy tells L2. Bytes that the kernel is done with leave it first.
enum Use { ONGOING, FINAL };

__forceinline__ unsigned long long evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__forceinline__ void load_box(void* target, const TensorMap& map, int column, const BoxCorner& c, Barrier& done,
                              Use use = ONGOING) {
  if (use == FINAL) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(target)),
        "l"(&map), "r"(column), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(shared_address(&done)), "l"(evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
        "[%6];" ::"r"(shared_address(target)),
        "l"(&map), "r"(column), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(shared_address(&done))
        : "memory");
  }
}

// Into L2.
__forceinline__ void prefetch_box(const TensorMap& map, int column, const BoxCorner& c) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(column),
               "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]));
}

// Both addresses and the size are multiples of 16.
__forceinline__ void load_bytes(void* target, const void* source, int bytes, Barrier& done, Use use = ONGOING) {
  if (use == FINAL) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(target)),
        "l"(source), "r"(bytes), "r"(shared_address(&done)), "l"(evict_first())
        : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(target)),
                 "l"(source), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
  }
}

// Through an im2col map: the pixels that one tap sees, from the window whose top left is `c` on.
__forceinline__ void load_pixels(void* target, const TensorMap& map, int channel, const BoxCorner& c,
                                 unsigned short tap_w, unsigned short tap_h, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], "
      "[%6], {%7, %8};" ::"r"(shared_address(target)),
      "l"(&map), "r"(channel), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(shared_address(&done)), "h"(tap_w),
      "h"(tap_h)
      : "memory");
}

__forceinline__ void store_box(const void* source, const TensorMap& map, int column, const BoxCorner& c,
                               Use use = ONGOING) {
  if (use == FINAL) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%2, %3, %4, %5}], [%0], %6;" ::"r"(
            shared_address(source)),
        "l"(&map), "r"(column), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "l"(evict_first())
        : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                     shared_address(source)),
                 "l"(&map), "r"(column), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2])
                 : "memory");
  }
}

// Like load_bytes, these two need multiples of 16. Each float is added atomically.
__forceinline__ void store_bytes(void* target, const void* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(shared_address(source)),
               "r"(bytes)
               : "memory");
}

__forceinline__ void add_floats(float* target, const void* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// Returns once this thread's stores no longer need their shared memory.
__forceinline__ void drain_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns once the stores that it has drained have reached global memory.
__forceinline__ void complete_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders what this thread has seen of global memory before its later bulk copies.
__forceinline__ void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Four 8x8 matrices of 16-bit values. Lane l passes the address of row l % 8 of matrix l / 8.
__forceinline__ void store_matrices(void* row, const unsigned* fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// A tile is stored as slabs of ROWS x SLAB_BYTES, one TMA box each, swizzled at that width.
template <int ROWS, int ROW_BYTES, int SLAB_BYTES> struct alignas(1024) SwizzledTile {
  static_assert(SLAB_BYTES == 64 || SLAB_BYTES == 128);
  static_assert(ROW_BYTES % SLAB_BYTES == 0 && ROWS * SLAB_BYTES % 1024 == 0);

  unsigned char slabs[ROW_BYTES / SLAB_BYTES][ROWS * SLAB_BYTES];

  __forceinline__ void* at(int row, int byte) {
    const int plain = row * SLAB_BYTES + byte % SLAB_BYTES;
    return &slabs[byte / SLAB_BYTES][plain ^ (plain >> 3 & SLAB_BYTES - 16)];
  }

  // BYTES of each row, from FIRST on, as a tile of their own.
  template <int FIRST, int BYTES> __forceinline__ SwizzledTile<ROWS, BYTES, SLAB_BYTES>& part() {
    static_assert(FIRST % SLAB_BYTES == 0 && FIRST + BYTES <= ROW_BYTES);
    return *reinterpret_cast<SwizzledTile<ROWS, BYTES, SLAB_BYTES>*>(slabs[FIRST / SLAB_BYTES]);
  }

  // These two copy the first BYTES of each row, through a map of elements T.
  template <class T, int BYTES = ROW_BYTES>
  __forceinline__ void load(const TensorMap& map, const BoxCorner& from, Barrier& done, int first_row = 0,
                            Use use = ONGOING) {
#pragma unroll
    for (int slab = 0; slab < BYTES / SLAB_BYTES; ++slab) {
      load_box(slabs[slab] + first_row * SLAB_BYTES, map, slab * SLAB_BYTES / bytes_of<T>, from, done, use);
    }
  }

  template <class T, int BYTES = ROW_BYTES>
  __forceinline__ void store(const TensorMap& map, const BoxCorner& to, int first_row = 0, Use use = ONGOING) const {
#pragma unroll
    for (int slab = 0; slab < BYTES / SLAB_BYTES; ++slab) {
      store_box(slabs[slab] + first_row * SLAB_BYTES, map, slab * SLAB_BYTES / bytes_of<T>, to, use);
    }
  }

  // A warp writes its 16 rows of accumulators, packed in pairs of 16-bit values.
  template <int N> __forceinline__ void write_rows(int first_row, const unsigned (&pairs)[N]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int byte = 0; byte < 8 * N; byte += 32) {
      store_matrices(at(first_row + lane % 16, byte + lane / 16 * 16), pairs + byte / 8);
    }
  }

  // The reverse: its 16 rows as the left operand of a product.
  template <int N> __forceinline__ void read_rows(unsigned (&pairs)[N], int first_row) {
#pragma unroll
    for (int byte = 0; byte < 8 * N; byte += 32) {
      load_matrices(reinterpret_cast<unsigned (&)[4]>(pairs[byte / 8]),
                    at(first_row + threadIdx.x % 16, byte + (threadIdx.x & 16)));
    }
  }

  // Like write_rows, for a main loop, whose registers could not keep an address for each store.
  template <int N> __forceinline__ void write_rows_often(int first_row, const unsigned (&pairs)[N]) {
    unsigned first = shared_address(at(first_row + threadIdx.x % 16, threadIdx.x & 16));
    asm volatile("" : "+r"(first));
#pragma unroll
    for (int byte = 0; byte < 8 * N; byte += 32) {
      const unsigned address = (first ^ byte % SLAB_BYTES) + byte / SLAB_BYTES * sizeof(slabs[0]);
      store_matrices(__cvta_shared_to_generic(address), pairs + byte / 8);
    }
  }
};

}  // namespace ok
