// Hands tiles of queries to persistent blocks. One whole warp of each block runs it.
// Constants: BLOCK_KEYS, CONSUMERS.
#pragma once
#include <oprkit/pipeline.cuh>
#include "problem.cuh"

namespace ok {

constexpr int BLOCK_QUERIES = 64 * CONSUMERS;

struct Schedule {
  int heads_a_section;  // heads whose tiles are interleaved, longest first; their K and V should fit in L2
  bool dynamic;         // tiles differ in cost, so blocks draw them from a counter
};

struct Tile {
  int batch;  // negative when there are no more
  int head;
  int first_query;
  int query_start;
  int queries;
  int key_start;
  int keys;
  int first_block;  // of keys
  int end_block;
};

class TileScheduler {
 public:
  __forceinline__ Tile next(const AttnProblem& problem, const Schedule& schedule, int* counter) {
    const int lane = threadIdx.x % 32;
    int drawn = -1;
    if (index_ < 0) {
      index_ = blockIdx.x;
    } else if (schedule.dynamic) {
      drawn = uniform(lane == 0 ? atomicAdd(counter, 1) : 0);
      index_ = gridDim.x + drawn;
    } else {
      index_ += gridDim.x;
    }
    const Group group = problem.queries.packed ? find_packed_group(problem) : whole_batch(problem);
    if (group.tiles_a_head == 0) {
      // Each tile is followed by exactly one draw, so this is the launch's last.
      if (lane == 0 && drawn >= 0 && drawn == group.first_index - 1) *counter = 0;
      return Tile{-1};
    }

    const int section_tiles = min(schedule.heads_a_section, group.heads) * group.tiles_a_head;
    const int section = (index_ - group.first_index) / section_tiles;
    const int within = (index_ - group.first_index) % section_tiles;
    const int first_head = section * schedule.heads_a_section;
    const int section_heads = min(schedule.heads_a_section, group.heads - first_head);
    const int head = first_head + within % section_heads;
    return make_tile(problem, group.first_batch + head / problem.heads, head % problem.heads,
                     (group.tiles_a_head - 1 - within / section_heads) * BLOCK_QUERIES);
  }

 private:
  // Heads with equally many tiles: those of a dense batch, or of one packed sequence. Past the last group,
  // `tiles_a_head` is 0 and `first_index` is the number of tiles.
  struct Group {
    int first_index;
    int first_batch;
    int heads;
    int tiles_a_head;
  };

  __forceinline__ Group whole_batch(const AttnProblem& problem) const {
    const int heads = problem.queries.batch * problem.heads, tiles = ceil_div(problem.queries.rows, BLOCK_QUERIES);
    // Every member is spelled out: within ?:, NVRTC 13.0 leaves omitted ones undefined instead of zero.
    return index_ < heads * tiles ? Group{0, 0, heads, tiles} : Group{heads * tiles, 0, 0, 0};
  }

  // Each lane holds one of 32 sequences. Indices only grow, so the window only moves forward.
  __forceinline__ Group find_packed_group(const AttnProblem& problem) {
    const int lane = threadIdx.x % 32;
    unsigned reaching;
    while ((reaching = __ballot_sync(WHOLE_WARP, index_ < end_index_)) == 0) {
      const int before = __shfl_sync(WHOLE_WARP, end_index_, 31);
      window_ += 32;
      if (window_ >= problem.queries.batch) return Group{before, 0, 0, 0};
      const bool exists = window_ + lane < problem.queries.batch;
      tiles_ = exists ? ceil_div(find_sequence(problem.queries, window_ + lane).length, BLOCK_QUERIES) : 0;
      end_index_ = before + running_sum(tiles_) * problem.heads;
    }
    const int owner = __ffs(reaching) - 1, tiles = __shfl_sync(WHOLE_WARP, tiles_, owner);
    return {__shfl_sync(WHOLE_WARP, end_index_, owner) - tiles * problem.heads, window_ + owner, problem.heads, tiles};
  }

  static __forceinline__ Tile make_tile(const AttnProblem& problem, int batch, int head, int first_query) {
    const Sequence queries = find_sequence(problem.queries, batch), keys = find_sequence(problem.keys, batch);
    const KeyRange seen = band(problem.rules, first_query, first_query + BLOCK_QUERIES - 1, queries.length, keys.length);
    return {batch,      head,        first_query,             queries.start,                 queries.length,
            keys.start, keys.length, seen.begin / BLOCK_KEYS, ceil_div(seen.end, BLOCK_KEYS)};
  }

  int index_ = -1;
  int window_ = -32;   // the sequence of lane 0
  int tiles_ = 0;      // a head, in this lane's sequence
  int end_index_ = 0;  // past the last tile of this lane's sequence
};

}  // namespace ok
