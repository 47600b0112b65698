// The tiles of wgmma.cuh and mma.cuh: which rows and which blocks of keys each has.
// Constants: BLOCK_KEYS, TILE_STRIPS, STRIPS_TOGETHER (those that one warp or warpgroup computes), and MAY_CUT_FINER:
// whether tiles may split their keys or have strips of heads.
#pragma once
#include <oprkit/early_start.cuh>
#include "../shared/block_mask.cuh"
#include "../shared/tile_scheduler.cuh"
#include "problem.cuh"

namespace ok {

constexpr int BLOCK_QUERIES = STRIP_ROWS * TILE_STRIPS;

// These two let the compiler drop what a kernel does not have.
__forceinline__ Strip narrowed(const Strip& strip) {
  return {strip.head, strip.first_query, MAY_CUT_FINER ? strip.heads_left : 0};
}
__forceinline__ Packing narrowed(const Packing& packing) {
  return {packing.heads, packing.abreast, MAY_CUT_FINER && packing.rows_are_heads};
}

using Blocks = VisitedBlocks<BLOCK_KEYS>;
static_assert(!HAS_BLOCK_MASK || MASK_SIDE % BLOCK_QUERIES == 0);

struct Tile : TileRows {
  int key_start;
  int keys;
  KeyRange seen;
  Blocks blocks;
  TilePart part;
  bool has_bad_length;

  __forceinline__ bool is_split() const { return MAY_CUT_FINER && part.count > 1; }
};

// What is needed to compute one of a tile's strips. The picking warp works it out ahead, a lane each.
struct WarpWork {
  Strip strip;
  Blocks blocks;  // its STRIPS_TOGETHER may see fewer than the tile does, or none
  int end_key;    // of those that they see
};

// By one whole warp of each block.
class TilePicker {
 public:
  __forceinline__ TilePicker(const AttnProblem& problem, const Packing& packing, const KeySplits& splits)
      : problem_(problem), packing_(packing), splits_(splits) {
    // Otherwise the first tile is picked without global memory.
    if (HAS_BLOCK_MASK || has_lengths(problem.queries) || has_lengths(problem.keys) || splits_keys()) {
      wait_for_previous_kernel();
    }
    if (splits_keys()) shares_.deal(splits, problem.queries.batch, [this](int sequence) { return measure(sequence); });
  }

  __forceinline__ Tile next(const Schedule& schedule, int* counters) {
#pragma unroll 1
    while (true) {
      const TilePlace place = scheduler_.next(problem_.queries, count_packs(), schedule, counters, *this);
      if (place.batch < 0) {
        if (splits_keys() && blockIdx.x == 0) *splits_.records_used = scheduler_.part().record;
        return Tile{{-1}};
      }
      Tile tile = make_tile(place, scheduler_.part());
      if (!splits_keys() || tile.part.count == 1 || narrow_to_part(tile)) return tile;
      splits_.headers[tile.part.record].count = 0;
    }
  }

  // For a kernel that has its own order, and splits no keys.
  __forceinline__ Tile whole_tile(const TilePlace& place) const {
    return place.batch < 0 ? Tile{{-1}} : make_tile(place, {0, 1, -1});
  }

  __forceinline__ WarpWork work_of(const Tile& tile, int strip) const {
    const KeyRange seen = keys_seen_by(tile, strip / STRIPS_TOGETHER * STRIPS_TOGETHER, STRIPS_TOGETHER);
    return {tile.strip(narrowed(packing_), strip), tile.blocks.within(seen), seen.end};
  }

  // These three are for the scheduler.
  __forceinline__ int count_tiles(int queries) const {
    return ceil_div(count_strips(narrowed(packing_), queries), TILE_STRIPS);
  }
  __forceinline__ bool splits_keys() const { return MAY_CUT_FINER && splits_.shares; }
  __forceinline__ int count_parts(int sequence) const { return shares_.count_parts(measure(sequence).blocks); }

 private:
  __forceinline__ int count_packs() const { return divide(problem_.heads, packing_.heads).whole; }

  // About as many as the longest tile has.
  __forceinline__ int most_blocks(int keys) const {
    const unsigned band = unsigned(problem_.rules.keys_before) + problem_.rules.keys_after + BLOCK_QUERIES;
    return ceil_div(int(min(unsigned(keys), band)), BLOCK_KEYS);
  }

  __forceinline__ SequenceWork measure(int sequence) const {
    const int queries = rows_to_write(problem_.queries, find_sequence(problem_.queries, sequence).length);
    return {count_tiles(queries) * count_packs(), most_blocks(find_sequence(problem_.keys, sequence).length)};
  }

  // By `count` strips from `index` on.
  __forceinline__ KeyRange keys_seen_by(const Tile& tile, int index, int count) const {
    const Packing packing = narrowed(packing_);
    const ScorePolicy policy(problem_.rules, tile.batch, tile.first_head, tile.queries, tile.keys);
    return policy.keys_seen_by(tile.strip(packing, index).first_query, tile.last_query(packing, index + count));
  }

  __forceinline__ Tile make_tile(const TilePlace& place, const TilePart& part) const {
    const Sequence queries = find_sequence(problem_.queries, place.batch),
                   keys = find_sequence(problem_.keys, place.batch);
    const int strips = count_strips(narrowed(packing_), rows_to_write(problem_.queries, queries.length));
    const int first_head = place.head * packing_.heads.value;
    // The tile that leaves warps idle is a sequence's first, which under a causal mask has the fewest keys.
    int start = place.first_row / STRIP_ROWS - (round_up(strips, TILE_STRIPS) - round_up(strips, STRIPS_TOGETHER)),
        first_query = 0;
    if constexpr (HAS_BLOCK_MASK) {
      // Heads are packed only if a sequence has a single list.
      const BlockLists& lists = problem_.rules.lists;
      const int first = first_tile(lists, problem_.queries, place.batch, first_head, queries.start);
      if (packing_.heads.value == 1) {
        first_query =
            BLOCK_QUERIES < MASK_SIDE ? place.first_row : reordered(lists, first, place.first_row, queries.length);
      }
      start = (packing_.heads.value == 1 ? first_query : place.first_row) / STRIP_ROWS;
    }
    const int end = min(start + TILE_STRIPS, strips);
    Tile tile{{place.batch, first_head, max(start, 0), end, queries.start, queries.length}, keys.start, keys.length};
    tile.seen = keys_seen_by(tile, 0, TILE_STRIPS);
    tile.blocks =
        find_blocks<Blocks>(problem_.rules, problem_.queries, place.batch, first_head, queries, first_query, tile.seen);
    if (HAS_BLOCK_MASK && tile.seen.end == 0) tile.blocks.end = tile.blocks.first;
    tile.part = part;
    tile.has_bad_length = !queries.valid || !keys.valid;
    return tile;
  }

  // A tile that a mask shortens needs fewer parts than its sequence has. False if this one is among the spare.
  __forceinline__ bool narrow_to_part(Tile& tile) const {
    const int most = most_blocks(tile.keys);
    const int needed = __float2int_ru(__fdividef(0.9999f * tile.part.count * min(tile.blocks.count(), most), most));
    tile.part.count = max(needed, 1);
    if (tile.part.index >= tile.part.count) return false;
    const Blocks own = tile.blocks = tile.blocks.run(tile.part.index, tile.part.count);
    const auto first_key = [&](int at) { return own.at(at, problem_.rules).first_key; };
    if (!HAS_BLOCK_MASK) {
      tile.seen = {max(tile.seen.begin, first_key(own.first)), min(tile.seen.end, first_key(own.end))};
    }
    return true;
  }

  const AttnProblem& problem_;
  const Packing& packing_;
  const KeySplits& splits_;
  TileScheduler<BLOCK_QUERIES, true> scheduler_;
  Shares shares_;
};

}  // namespace ok
