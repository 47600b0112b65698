// Hands tiles of ROWS tokens to persistent blocks. One whole warp of each block runs it.
#pragma once
#include <oprkit/pipeline.cuh>
#include "key_splits.cuh"

namespace ok {

struct Schedule {
  int heads_a_section;  // heads whose tiles are interleaved, longest first; what they stream should fit in L2
  int last_heads;       // of the last section, if that is to be larger, so that the SMs finish together
  bool dynamic;         // tiles differ in cost, so blocks draw them from a counter
};

// How a kernel cuts a sequence into tiles, if it neither packs heads nor splits keys.
template <int ROWS> struct WholeTiles {
  static __forceinline__ int count_tiles(int rows) { return ceil_div(rows, ROWS); }
  static __forceinline__ bool splits_keys() { return false; }
  static __forceinline__ int count_parts(int sequence) { return 1; }
};

// LAST_FIRST suits tiles of queries, which a causal mask makes longer towards the end. Tiles of keys get shorter.
// With DRAWS_ALL, which needs a dynamic schedule, a tile is never kept for a block that has not started.
template <int ROWS, bool LAST_FIRST, bool DRAWS_ALL = false> class TileScheduler {
 public:
  // With packed heads, a place's head is a pack, and its rows are the pack's strips. With split keys, each sequence is
  // one section.
  template <class Cuts = WholeTiles<ROWS>>
  __forceinline__ TilePlace next(const Sequences& all, int heads, const Schedule& schedule, int* counters,
                                 const Cuts& cuts = {}) {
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
    const Group group = all.packed || cuts.splits_keys() ? find_sequence_group(all, heads, cuts)
                                                         : whole_batch(all.batch * heads, cuts.count_tiles(all.rows));
    if (group.tiles_a_head == 0) {
      if (schedule.dynamic && lane == 0) leave(counters);
      part_.record = group.first_record;
      return TilePlace{-1, 0, 0};
    }

    const int index = index_ - group.first_index;
    int head, turn;
    part_ = {0, 1, -1};
    if (cuts.splits_keys()) {
      turn = index / group.heads;
      const int within = index - turn * group.heads;
      head = within / group.parts;
      if (group.parts > 1) part_ = {within - head * group.parts, group.parts, group.first_record + index};
    } else {
      const int leading = max(group.heads - schedule.last_heads, 0);
      int first_head = leading, section_heads = group.heads - leading;
      if (index < leading * group.tiles_a_head) {
        first_head = index / (min(schedule.heads_a_section, leading) * group.tiles_a_head) * schedule.heads_a_section;
        section_heads = min(schedule.heads_a_section, leading - first_head);
      }
      const int within = index - first_head * group.tiles_a_head;
      head = first_head + within % section_heads, turn = within / section_heads;
    }
    return {group.first_batch + head / heads, head % heads, (LAST_FIRST ? group.tiles_a_head - 1 - turn : turn) * ROWS};
  }

  // Of the latest place. After the last, its `record` is the number of records.
  __forceinline__ const TilePart& part() const { return part_; }

 private:
  enum Counter { DRAWN, BLOCKS_DONE };

  // The last block to leave clears both counters. That depends on no length, so no bad one can spoil a later launch.
  static __forceinline__ void leave(int* counters) {
    if (atomicInc(reinterpret_cast<unsigned*>(&counters[BLOCKS_DONE]), gridDim.x - 1) == gridDim.x - 1) {
      counters[DRAWN] = 0;
    }
  }

  // Heads with equally many tiles: those of a dense batch, or of one sequence. Past the last group, `tiles_a_head` is 0
  // and the first index and record are the numbers of those.
  struct Group {
    int first_index;
    int first_batch;
    int heads;  // counting each part as one
    int tiles_a_head;
    int parts;
    int first_record;
  };

  // Every member is spelled out: within ?:, NVRTC 13.0 leaves omitted ones undefined instead of zero.
  __forceinline__ Group whole_batch(int heads, int tiles) const {
    return index_ < heads * tiles ? Group{0, 0, heads, tiles, 1, 0} : Group{heads * tiles, 0, 0, 0, 1, 0};
  }

  // Each lane holds one of 32 sequences. Indices only grow, so the window only moves forward.
  template <class Cuts> __forceinline__ Group find_sequence_group(const Sequences& all, int heads, const Cuts& cuts) {
    const auto of_lane = [](int value, int lane) { return __shfl_sync(WHOLE_WARP, value, lane); };
    unsigned reaching;
    while ((reaching = __ballot_sync(WHOLE_WARP, index_ < end_index_)) == 0) {
      const int before = of_lane(end_index_, 31), records_before = cuts.splits_keys() ? of_lane(end_record_, 31) : 0;
      window_ += 32;
      if (window_ >= all.batch) return Group{before, 0, 0, 0, 1, records_before};
      const int sequence = window_ + threadIdx.x % 32;
      tiles_ = sequence < all.batch ? cuts.count_tiles(rows_to_write(all, find_sequence(all, sequence).length)) : 0;
      if (cuts.splits_keys()) {
        parts_ = tiles_ ? cuts.count_parts(sequence) : 1;
        end_record_ = records_before + running_sum(parts_ > 1 ? tiles_ * parts_ : 0) * heads;
      }
      end_index_ = before + running_sum(tiles_ * parts_) * heads;
    }
    const int owner = __ffs(reaching) - 1, tiles = of_lane(tiles_, owner),
              parts = cuts.splits_keys() ? of_lane(parts_, owner) : 1;
    const int count = tiles * parts * heads,
              first_record = cuts.splits_keys() ? of_lane(end_record_, owner) - count : 0;
    return {of_lane(end_index_, owner) - count, window_ + owner, heads * parts, tiles, parts, first_record};
  }

  int index_ = -1;
  int window_ = -32;    // the sequence of lane 0
  int tiles_ = 0;       // a head, in this lane's sequence
  int parts_ = 1;       // of each of those
  int end_index_ = 0;   // past the last tile of this lane's sequence
  int end_record_ = 0;  // and past its last record
  TilePart part_;
};

// Passes tiles from the warp that picks them to every other. `Tile::batch` is negative when there are no more.
template <class Tile, int AHEAD = 2> struct TileQueue {
  Tile tiles[AHEAD];
  Ring<AHEAD> ring;

  __forceinline__ void init(int reading_warps) { ring.init(32, 32 * reading_warps); }

  // By one whole warp. Any lane may `annotate` a queued tile in shared memory. Then it is handed over, and `work`
  // follows.
  template <class Pick, class Annotate, class Work> __forceinline__ void fill(Pick pick, Annotate annotate, Work work) {
    for (Cursor<AHEAD> at;; at.advance()) {
      const Tile picked = pick();
      ring.wait_empty(at);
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
