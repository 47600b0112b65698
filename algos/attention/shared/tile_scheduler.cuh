// Hands tiles of ROWS tokens to persistent blocks. One whole warp of each block runs it.
#pragma once
#include <oprkit/pipeline.cuh>
#include "packing.cuh"
#include "sequences.cuh"

namespace ok {

struct Schedule {
  int heads_a_section;  // heads whose tiles are interleaved, longest first; what they stream should fit in L2
  bool dynamic;         // tiles differ in cost, so blocks draw them from a counter
};

// LAST_FIRST suits tiles of queries, which a causal mask makes longer towards the end. Tiles of keys get shorter.
// With DRAWS_ALL, which needs a dynamic schedule, a tile is never kept for a block that has not started.
template <int ROWS, bool LAST_FIRST, bool DRAWS_ALL = false> class TileScheduler {
 public:
  // With packed heads, a place's head is a pack, and its rows are the pack's strips.
  __forceinline__ explicit TileScheduler(int packed_heads = 1) : packed_heads_(packed_heads) {}

  __forceinline__ TilePlace next(const Sequences& all, int heads, const Schedule& schedule, int* counters) {
    const int lane = threadIdx.x % 32;
    if (index_ < 0 && !DRAWS_ALL) {
      index_ = blockIdx.x;
      // In a graph each launch has counters of its own, which are cold.
      if (schedule.dynamic && lane == 0) prefetch_line(reinterpret_cast<unsigned long long>(counters));
    } else if (schedule.dynamic) {
      index_ = (DRAWS_ALL ? 0 : gridDim.x) + uniform(lane == 0 ? atomicAdd(&counters[DRAWN], 1) : 0);
    } else {
      index_ += gridDim.x;
    }
    const Group group = all.packed ? find_packed_group(all, heads) : whole_batch(all, all.batch * heads);
    if (group.tiles_a_head == 0) {
      if (schedule.dynamic && lane == 0) leave(counters);
      return TilePlace{-1, 0, 0};
    }

    const int section_tiles = min(schedule.heads_a_section, group.heads) * group.tiles_a_head;
    const int section = (index_ - group.first_index) / section_tiles;
    const int within = (index_ - group.first_index) % section_tiles;
    const int first_head = section * schedule.heads_a_section;
    const int section_heads = min(schedule.heads_a_section, group.heads - first_head);
    const int head = first_head + within % section_heads, turn = within / section_heads;
    return {group.first_batch + head / heads, head % heads, (LAST_FIRST ? group.tiles_a_head - 1 - turn : turn) * ROWS};
  }

 private:
  enum Counter { DRAWN, BLOCKS_DONE };

  // The last block to leave clears both counters. That depends on no length, so no bad one can spoil a later launch.
  static __forceinline__ void leave(int* counters) {
    if (atomicInc(reinterpret_cast<unsigned*>(&counters[BLOCKS_DONE]), gridDim.x - 1) == gridDim.x - 1) counters[DRAWN] = 0;
  }

  // Heads with equally many tiles: those of a dense batch, or of one packed sequence. Past the last group,
  // `tiles_a_head` is 0 and `first_index` is the number of tiles.
  struct Group {
    int first_index;
    int first_batch;
    int heads;
    int tiles_a_head;
  };

  __forceinline__ int count_tiles(int length) const { return ceil_div(count_strips(length, packed_heads_), ROWS / STRIP_ROWS); }

  __forceinline__ Group whole_batch(const Sequences& all, int heads) const {
    const int tiles = count_tiles(all.rows);
    // Every member is spelled out: within ?:, NVRTC 13.0 leaves omitted ones undefined instead of zero.
    return index_ < heads * tiles ? Group{0, 0, heads, tiles} : Group{heads * tiles, 0, 0, 0};
  }

  // Each lane holds one of 32 sequences. Indices only grow, so the window only moves forward.
  __forceinline__ Group find_packed_group(const Sequences& all, int heads) {
    const int lane = threadIdx.x % 32;
    unsigned reaching;
    while ((reaching = __ballot_sync(WHOLE_WARP, index_ < end_index_)) == 0) {
      const int before = __shfl_sync(WHOLE_WARP, end_index_, 31);
      window_ += 32;
      if (window_ >= all.batch) return Group{before, 0, 0, 0};
      const bool exists = window_ + lane < all.batch;
      tiles_ = exists ? count_tiles(find_sequence(all, window_ + lane).length) : 0;
      end_index_ = before + running_sum(tiles_) * heads;
    }
    const int owner = __ffs(reaching) - 1, tiles = __shfl_sync(WHOLE_WARP, tiles_, owner);
    return {__shfl_sync(WHOLE_WARP, end_index_, owner) - tiles * heads, window_ + owner, heads, tiles};
  }

  const int packed_heads_;
  int index_ = -1;
  int window_ = -32;   // the sequence of lane 0
  int tiles_ = 0;      // a head, in this lane's sequence
  int end_index_ = 0;  // past the last tile of this lane's sequence
};

// Passes tiles from the warp that picks them to every other. `Tile::batch` is negative when there are no more.
template <class Tile, int AHEAD = 2> struct TileQueue {
  Tile tiles[AHEAD];
  Ring<AHEAD> ring;

  __forceinline__ void init(int reading_warps) { ring.init(32, 32 * reading_warps); }

  // By one whole warp. Any lane may `annotate` a queued tile in shared memory. Then it is handed over, and `work` follows.
  template <class Pick, class Annotate, class Work> __forceinline__ void fill(Pick pick, Annotate annotate, Work work) {
    for (Cursor<AHEAD> at;; at.advance()) {
      ring.wait_empty(at);
      const Tile picked = pick();
      if (elect_one()) tiles[at.stage] = picked;
      __syncwarp();
      if (picked.batch >= 0) annotate(tiles[at.stage]);
      ring.full[at.stage].arrive();
      if (picked.batch < 0) return;
      work(tiles[at.stage]);
    }
  }

  template <class Pick, class Work> __forceinline__ void fill(Pick pick, Work work) {
    fill(pick, [](const Tile&) {}, work);
  }

  // By each other warp.
  template <class Work> __forceinline__ void for_each(Work work) {
    for (Cursor<AHEAD> at;;) {
      ring.wait_full(at);
      const Tile tile = tiles[at.stage];
      ring.release_by_lanes(at);
      if (uniform(tile.batch) < 0) return;
      work(tile);
    }
  }

  // The same with the tile left in the queue until its work is done, which spares registers.
  template <class Work> __forceinline__ void for_each_in_place(Work work) {
    for (Cursor<AHEAD> at;; ring.release_by_lanes(at)) {
      ring.wait_full(at);
      if (uniform(tiles[at.stage].batch) < 0) return;
      work(tiles[at.stage]);
    }
  }
};

}  // namespace ok
