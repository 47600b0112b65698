// A 16-bit bias that TMA brings into shared memory, a tile with each block. A warp's own loads of it would touch eight
// cache lines each, and take longer than a narrow head's products.
// Constants: STAGES_BIAS, which is whether the kernel has room for the tiles.
#pragma once
#include "sequence_map.cuh"

namespace ok {

template <int QUERIES, int KEYS> struct BiasTile : SwizzledTile<QUERIES, round_up(2 * KEYS, 64), KEYS % 64 ? 64 : 128> {
  static_assert(!STAGES_BIAS || (sizeof(BiasElem) == 2 && KEYS % 32 == 0));

  // One box of queries, into the rows from `first_row` on.
  __forceinline__ void fetch(const SequenceMap& bias, const BoxCorner& from, int first_key, Barrier& landed,
                             int first_row = 0) {
    constexpr int SLAB_KEYS = sizeof(this->slabs[0]) / QUERIES / 2;
#pragma unroll
    for (int slab = 0; slab < KEYS / SLAB_KEYS; ++slab) {
      load_box(this->slabs[slab] + 2 * SLAB_KEYS * first_row, bias.map, first_key + slab * SLAB_KEYS, from, landed);
    }
  }
};

}  // namespace ok
