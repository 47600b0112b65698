// Loading a block of paged keys or values into a swizzled tile, by one whole warp. The page table is read before the
// tile is free. Keys past the sequence's end, or in a bad page, load as zeros. The storing warp reports those pages.
// Constants: Elem, BLOCK_KEYS, SLAB_BYTES.
#pragma once
#include "../shared/sequence_map.cuh"
#include "../shared/sequences.cuh"

namespace ok {

// Pages that are no multiple of 8 keys would take TMA too many boxes, so they are copied by rows.
enum Paging { UNPAGED, BY_BOXES, BY_ROWS };

// Of one sequence and one KV head.
struct PagedBlock {
  const PageTable& table;
  int sequence;
  int head;
  int first_key;
  int keys;  // of the sequence

  __forceinline__ TokenPlace find(int row) const {
    const bool exists = row < BLOCK_KEYS && first_key + row < keys;
    return exists ? find_paged_token(table, sequence, first_key + row, StreamState{}) : TokenPlace{0, 0, false};
  }
};

// A lane loads a box of `box_keys`, which divides both a page and a block.
template <class Buffer, int STAGES>
__forceinline__ void load_by_boxes(Buffer& buffer, const SequenceMap& pool, const PagedBlock& block, int box_keys,
                                   Ring<STAGES>& ring, const Cursor<STAGES>& at) {
  static_assert(BLOCK_KEYS <= 32 * 8);
  const int row = threadIdx.x % 32 * box_keys;
  const TokenPlace place = block.find(row);
  const int in_page = place.valid ? place.row + min(block.keys - block.first_key - row, box_keys) : 0;
  const BoxCorner from = find_corner(pool, place.valid ? place.outer : 0, block.head, 0, in_page, place.row);
  ring.wait_empty(at);
  if (elect_one()) ring.full[at.stage].arrive_expecting(sizeof(buffer.slabs));
  __syncwarp();
  if (row < BLOCK_KEYS) buffer.template load<Elem>(pool.map, from, ring.full[at.stage], row);
  __syncwarp();
}

// A lane finds one of each 32 keys, and a slab's worth of lanes copies it. Every lane arrives at the ring.
template <int SIZE, class Buffer, int STAGES>
__forceinline__ void load_by_rows(Buffer& buffer, const TensorRef& pool, const PagedBlock& block, Ring<STAGES>& ring,
                                  const Cursor<STAGES>& at) {
  constexpr int ROW_BYTES = SIZE * bytes_of<Elem>, LANES_A_ROW = SLAB_BYTES / 16;
  const int lane = threadIdx.x % 32, own_byte = lane % LANES_A_ROW * 16;
  unsigned long long found[ceil_div(BLOCK_KEYS, 32)];
#pragma unroll
  for (int i = 0; 32 * i < BLOCK_KEYS; ++i) {
    const TokenPlace place = block.find(32 * i + lane);
    found[i] = place.valid ? reinterpret_cast<unsigned long long>(element<Elem>(pool, place.outer, place.row, block.head)) : 0;
  }
  ring.wait_empty(at);
#pragma unroll
  for (int first = 0; first < BLOCK_KEYS; first += 32 / LANES_A_ROW) {
    const int row = first + lane / LANES_A_ROW;
    const char* const source = reinterpret_cast<const char*>(__shfl_sync(WHOLE_WARP, found[first / 32], row % 32));
    // The swizzle repeats every 8 rows.
    char* const target = static_cast<char*>(buffer.at(row % 8, own_byte)) + first / 8 * 8 * SLAB_BYTES;
#pragma unroll
    for (int slab = 0; slab < ROW_BYTES; slab += SLAB_BYTES) {
      copy_async(target + slab * BLOCK_KEYS, source + slab + own_byte, source && slab + own_byte < ROW_BYTES);
    }
  }
  ring.full[at.stage].arrive_after_copies();
}

}  // namespace ok
