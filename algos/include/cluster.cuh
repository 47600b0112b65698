// sm_90 clusters: blocks that load a tile once for all of them.
#pragma once
#include "tma.cuh"

namespace ok {

__forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// At the barrier in the same place of one of the cluster's blocks.
__forceinline__ void arrive_in_block(Barrier& barrier, unsigned block) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
                   shared_address(&barrier)),
               "r"(block)
               : "memory");
}

// By a whole warp, which counts as one reader of this stage in each of the cluster's BLOCKS.
template <int BLOCKS, int STAGES> __forceinline__ void release_in_cluster(Ring<STAGES>& ring, Cursor<STAGES>& at) {
  if constexpr (BLOCKS == 1) return ring.release(at);
  if (const unsigned block = threadIdx.x % 32; block < BLOCKS) arrive_in_block(ring.empty[at.stage], block);
  __syncwarp();
  at.advance();
}

// Like load_pixels, to the same place in each block whose bit is set in `blocks`.
__forceinline__ void multicast_pixels(void* target, const TensorMap& map, int channel, const BoxCorner& c,
                                      unsigned short tap_w, unsigned short tap_h, Barrier& done,
                                      unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;" ::"r"(shared_address(target)),
      "l"(&map), "r"(channel), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(shared_address(&done)), "h"(tap_w),
      "h"(tap_h), "h"(blocks)
      : "memory");
}

}  // namespace ok
