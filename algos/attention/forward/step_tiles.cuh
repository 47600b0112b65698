// The tiles of a step, and the warp of each block that draws them from the plan's two queues.
#pragma once
#include <oprkit/pipeline.cuh>
#include "../shared/key_blocks.cuh"
#include "block_counters.cuh"
#include "step_plan.cuh"

namespace ok {

using Blocks = KeyBlocks<BLOCK_KEYS>;

struct StepTile : RowRun {
  int key_start;
  int keys;
  KeyRange seen;
  Blocks blocks;
  int part;
  int parts;
  int first_partial;  // of its first part
  bool is_only;       // no other tile reads its keys
  bool has_bad_length;
  bool breaks_promise;
  bool has_segments_after;

  // An SM that meets a tile's segments in turn has each as a tile of its own, whose `part` counts them.
  __forceinline__ bool follows_segment() const { return IS_INVARIANT && parts == 1 && part > 0; }
  __forceinline__ bool leads_to_segment() const { return IS_INVARIANT && parts == 1 && has_segments_after; }
};

struct WarpgroupWork {
  Blocks blocks;  // it may see fewer than the tile does, or none
  int end_key;
};

// What the picking warp knows of 32 sequences of its queue.
struct WindowEntry {
  StepSequence sequence;
  int parts;  // of each tile
  int first_index;
  int end_partial;  // past its last partial row, and its last block
  unsigned end_block;
};

class StepPicker {
 public:
  __forceinline__ StepPicker(const Step& step, const StepCosts& costs, const Survey& survey, const StepPlan& plan,
                             WindowEntry (&window)[32], BlockCounters& counters)
      : step_(step), costs_(costs), survey_(survey), plan_(plan), window_(window), counters_(counters) {
    enter(blockIdx.x < plan.heavy_sms ? HEAVY : LIGHT);
  }

  // A block's first tile needs no counter. It stays with its queue until that is empty, and then helps with the other.
  __forceinline__ StepTile next() {
    const int owner = segment_ ? __ffs(__ballot_sync(WHOLE_WARP, index_ < end_index_)) - 1 : draw_piece();
    if (owner < 0) return StepTile{{-1}};
    const StepTile tile = make_tile(owner);
    segment_ = tile.leads_to_segment() ? segment_ + 1 : 0;
    return tile;
  }

  __forceinline__ WarpgroupWork work_of(const StepTile& tile, int warpgroup) const {
    const KeyRange seen = keys_seen_by(tile, 64 * warpgroup, 64);
    return {tile.blocks.within(seen), seen.end};
  }

  __forceinline__ void list_if_split(const StepTile& tile) const {
    if (tile.parts == 1 || tile.part > 0 || !elect_one()) return;
    step_.splits.tiles[counters_.count_split_tile()] = {tile, tile.parts, tile.first_partial};
  }

  // After the last tile. Every block finds the same.
  __forceinline__ bool has_split() const { return has_split_; }

 private:
  // As `find_owner`, or -1 once both queues are empty.
  __forceinline__ int draw_piece() {
#pragma unroll 1
    while (true) {
      const bool is_first = index_ < 0;
      index_ = 0;
      if (survey_.has(queue_)) {
        index_ = is_first ? blockIdx.x - (queue_ == LIGHT) * plan_.heavy_sms : draw();
        if (const int owner = find_owner(); owner >= 0) return owner;
      }
      if (has_changed_queue_) return -1;
      has_changed_queue_ = true;
      enter(queue_ ^ 1);
    }
  }

  __forceinline__ int draw() const {
    const int dealt = queue_ == HEAVY ? plan_.heavy_sms : gridDim.x - plan_.heavy_sms;
    return dealt + uniform(threadIdx.x % 32 == 0 ? counters_.draw(queue_) : 0);
  }

  __forceinline__ void enter(int queue) { queue_ = queue, window_start_ = survey_.first[queue] - 32, end_index_ = 0; }

  // The lane whose sequence has the piece `index_`, or -1 past the last. Indices only grow, so the window only moves
  // forward.
  __forceinline__ int find_owner() {
    unsigned reaching;
#pragma unroll 1
    while ((reaching = __ballot_sync(WHOLE_WARP, index_ < end_index_)) == 0) {
      if ((window_start_ += 32) >= int(survey_.end[queue_])) return -1;
      fill_window();
    }
    return __ffs(reaching) - 1;
  }

  __forceinline__ void fill_window() {
    const int lane = threadIdx.x % 32, end = survey_.end[queue_], heads = step_.kv_heads.value;
    const bool is_first = window_start_ == survey_.first[queue_];
    const int partials_before = is_first ? 0 : window_[31].end_partial,
              blocks_before = is_first ? 0 : window_[31].end_block;
    __syncwarp();
    WindowEntry& own = window_[lane];
    const StepSequence sequence(step_, min(window_start_ + lane, end - 1));
    const SequenceLoad load(step_, own.sequence = sequence);
    const int tiles = window_start_ + lane < end && load.is_light() == queue_ ? load.tiles : 0;
    int parts;
    if (queue_ == LIGHT) {
      const unsigned end_block = own.end_block = blocks_before + running_sum(tiles * load.longest);
      const float after = float(survey_.blocks[LIGHT] - end_block) * heads;
      parts = plan_.count_light_parts(load, __fdividef(after, gridDim.x), costs_);
    } else {
      parts = plan_.count_heavy_parts(load.longest);
    }
    if (IS_INVARIANT && parts > 1) parts = load.segments();
    int end_partial = partials_before;
    if (__any_sync(WHOLE_WARP, tiles && parts > 1)) {
      // A sequence that finds no room for its parts' rows stays whole.
      const int room = queue_ == LIGHT ? step_.splits.light_rows : step_.splits.heavy_rows;
      const int wanted = tiles && parts > 1 ? min(1ll * load.rows * heads * parts, room + 1ll) : 0;
      end_partial = min(partials_before, room + 1) + running_sum(wanted);
      if (end_partial > room) parts = 1;
      has_split_ |= __any_sync(WHOLE_WARP, tiles && parts > 1);
    }
    end_index_ = __shfl_sync(WHOLE_WARP, end_index_, 31) + running_sum(tiles * heads * parts);
    own.parts = parts, own.first_index = end_index_ - tiles * heads * parts, own.end_partial = end_partial;
    __syncwarp();
  }

  // Counting from the last.
  static __forceinline__ Blocks segment_of(const Blocks& all, int index) {
    const int first = (ceil_div(all.end, SEGMENT_BLOCKS) - 1 - index) * SEGMENT_BLOCKS;
    return {max(first, all.first), max(min(first + SEGMENT_BLOCKS, all.end), all.first)};
  }

  // By `count` rows from `row` on.
  __forceinline__ KeyRange keys_seen_by(const StepTile& tile, int row, int count) const {
    if (row >= tile.count) return {0, 0};
    const ScorePolicy policy(step_.problem.rules, tile.batch, 0, tile.queries, tile.keys);
    return policy.keys_seen_by(find_row(step_, tile, row).query,
                               find_row(step_, tile, min(row + count, tile.count) - 1).query);
  }

  // A sequence's longest tiles come first. Its heads run side by side, unless L2 would lose keys that other tiles need.
  __forceinline__ StepTile make_tile(int owner) const {
    const WindowEntry& entry = window_[owner];
    const StepSequence& sequence = entry.sequence;
    const int batch = window_start_ + owner, parts = entry.parts, piece = index_ - entry.first_index;
    const int rows = sequence.rows(step_), tiles = ceil_div(rows, TILE_ROWS), heads = step_.kv_heads.value;
    auto [within_head, head] = divide(piece, step_.kv_heads);
    if (tiles > 1 && min(sequence.keys.length, step_.problem.rules.keys_before) > costs_.keys_in_l2) {
      head = piece / (tiles * parts), within_head = piece - head * tiles * parts;
    }
    const int turn = parts > 1 ? within_head / parts : within_head, end = rows - turn * TILE_ROWS,
              first = max(end - TILE_ROWS, 0);

    StepTile tile{
        {batch, head, first, end - first, sequence.queries.start, sequence.queries.length, sequence.first_key > 0}};
    tile.key_start = sequence.keys.start, tile.keys = sequence.keys.length;
    tile.seen = keys_seen_by(tile, 0, TILE_ROWS);
    tile.seen.begin = min(max(tile.seen.begin, sequence.first_key), tile.seen.end);
    tile.blocks = Blocks::covering(tile.seen);
    tile.part = within_head - turn * parts + segment_, tile.parts = parts;
    if (IS_INVARIANT || parts > 1) {
      const Blocks all = tile.blocks;
      tile.blocks = IS_INVARIANT ? segment_of(all, tile.part) : all.run(tile.part, parts);
      tile.has_segments_after = tile.blocks.first > all.first;
      tile.seen = {max(tile.seen.begin, tile.blocks[tile.blocks.first].first_key),
                   min(tile.seen.end, tile.blocks[tile.blocks.end].first_key)};
      tile.first_partial =
          (queue_ == LIGHT) * step_.splits.heavy_rows + entry.end_partial - ((heads - head) * rows - first) * parts;
    }
    tile.is_only = tiles == 1;
    tile.has_bad_length = !sequence.queries.valid || !sequence.keys.valid;
    tile.breaks_promise = sequence.breaks_promise;
    return tile;
  }

  const Step& step_;
  const StepCosts& costs_;
  const Survey& survey_;
  const StepPlan& plan_;
  WindowEntry (&window_)[32];
  BlockCounters& counters_;
  int queue_;
  int index_ = -1;
  int segment_ = 0;
  bool has_changed_queue_ = false;
  bool has_split_ = false;
  int window_start_;
  int end_index_;  // past the last piece of this lane's sequence
};

}  // namespace ok
