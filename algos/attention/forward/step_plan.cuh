// The plan of a step, which every block makes alike from the lengths.
//
// Sequences of few rows are bound by memory, and form the light queue. The others form the heavy one. Each queue starts
// with its share of the SMs, so that both kinds of work run side by side. Times count the blocks of keys that a full
// tile meets.
// Planning and the first read of the page table take about 6 microseconds, most of it one warp's dependent
// instructions. Prefetching keys meanwhile slows that warp by as much as it gains.
#pragma once
#include "../shared/key_splits.cuh"
#include "step_problem.cuh"

namespace ok {

// As in step_workspace.py.
__forceinline__ int most_parts(int blocks) { return min(max(blocks / FEWEST_BLOCKS, 1), MOST_PARTS); }

// The first six are times.
struct StepCosts {
  float light_block;    // of a light tile, on one SM
  float dram_block;     // to read a block, for the whole GPU
  float to_start;       // a tile
  float to_leave;       // a full tile's rows for the merge
  float to_merge;       // those rows, for the whole GPU
  float to_meet;        // for a merge of any size
  float last_part;      // of the light queue, over an SM's share of the keys
  float spare_sms;      // the share that DRAM does not need, if it sets the pace
  int keys_in_l2;       // for each KV head
  int light_in_flight;  // blocks of a tile whose keys no other reads, as are the next
  int heavy_in_flight;
};

// For one KV head.
struct SequenceLoad {
  int rows;
  int keys;
  int tiles;
  int longest;  // in blocks, as are the next two
  int typical;
  int cached;

  __forceinline__ SequenceLoad(const Step& step, const StepSequence& sequence) {
    const ScoreRules& rules = step.problem.rules;
    const int queries = sequence.queries.length;
    keys = sequence.keys.length - sequence.first_key;
    const auto blocks = [](unsigned some, int most) { return ceil_div(min(some, unsigned(max(most, 0))), BLOCK_KEYS); };
    const unsigned band = unsigned(rules.keys_before) + rules.keys_after + min(queries, TILE_ROWS);
    rows = sequence.rows(step);
    tiles = ceil_div(rows, TILE_ROWS);
    longest = blocks(band, keys);
    typical = blocks(band, keys - (rules.keys_after || tiles == 1 ? 0 : queries / 2));
    cached = blocks(unsigned(rules.keys_before) + queries, keys);
  }

  // The most that a tile meets. A window may start within a block.
  __forceinline__ int segments() const {
    return min(ceil_div(longest, SEGMENT_BLOCKS) + 1, ceil_div(keys, SEGMENT_BLOCKS * BLOCK_KEYS));
  }

  __forceinline__ bool is_light() const { return rows <= LIGHT_ROWS; }
};

enum Queue { HEAVY, LIGHT };

// In shared memory. Its sums only steer the plan, so an overflow costs only time.
struct Survey {
  unsigned blocks[2];
  unsigned first[2];  // of each queue's sequences
  unsigned end[2];
  unsigned cached_blocks;
  unsigned light_tiles;
  unsigned heavy_tiles;
  unsigned heavy_rows;
  unsigned longest_heavy;
  unsigned is_irregular;  // a length is bad, or a packed row is in no sequence

  __forceinline__ void clear() { *this = {{0, 0}, {~0u, ~0u}, {0, 0}, 0, 0, 0, 0, 0, 0}; }

  // By a whole block, a thread a sequence.
  __forceinline__ void take(const Step& step) {
    const int batch = step.problem.queries.batch;
#pragma unroll 1
    for (int index = threadIdx.x; index / 32 * 32 < batch; index += blockDim.x) {
      const StepSequence sequence(step, min(index, batch - 1));
      const Sequence& own = sequence.queries;
      const Sequences& all = step.problem.queries;
      const bool leaves_rows =
          (index == 0 && own.start > 0) || (index == batch - 1 && own.start + own.length < all.rows);
      if ((all.packed && leaves_rows) || !own.valid || !sequence.keys.valid) atomicOr(&is_irregular, 1);
      const SequenceLoad load(step, sequence);
      const bool exists = index < batch && load.rows, is_heavy = exists && !load.is_light(),
                 leads = threadIdx.x % 32 == 0;
      const auto add = [&](unsigned& total, unsigned term) {
        if (term = __reduce_add_sync(WHOLE_WARP, term); leads) atomicAdd(&total, term);
      };
#pragma unroll
      for (int queue = HEAVY; queue <= LIGHT; ++queue) {
        const bool is_in = exists && load.is_light() == queue;
        add(blocks[queue], is_in * unsigned(load.tiles) * load.typical);
        if (const unsigned members = __ballot_sync(WHOLE_WARP, is_in); members && leads) {
          atomicMin(&first[queue], index + __ffs(members) - 1), atomicMax(&end[queue], index + 32 - __clz(members));
          if (queue == LIGHT) atomicAdd(&light_tiles, __popc(members));
        }
      }
      add(cached_blocks, exists * load.cached), add(heavy_tiles, is_heavy * load.tiles),
          add(heavy_rows, is_heavy * load.rows);
      if (const unsigned most = __reduce_max_sync(WHOLE_WARP, is_heavy * load.longest); leads) {
        atomicMax(&longest_heavy, most);
      }
    }
  }

  __forceinline__ bool has(int queue) const { return end[queue] > 0; }
};

struct StepPlan {
  int heavy_sms;  // the first ones. The rest start with the light queue
  float heavy_parts_a_block;
  float share_of_blocks;  // an SM's, of all that are cached

  // By a whole warp.
  static __forceinline__ StepPlan make(const Step& step, const Survey& survey, const StepCosts& costs) {
    const float sms = gridDim.x, heads = step.kv_heads.value, cached = survey.cached_blocks * heads;
    StepPlan plan{0, 0.f, __fdividef(cached, sms)};
    if (survey.has(HEAVY)) plan.cut_heavy_tiles(step, survey, costs);
    return plan;
  }

  // Parts shrink towards the queue's end, so that the SMs finish together whatever the order of the lengths.
  __forceinline__ int count_light_parts(const SequenceLoad& load, float blocks_after_for_an_sm,
                                        const StepCosts& costs) const {
    // More rows cost more to merge, so they get longer parts, up to an SM's whole share.
    const float fewest =
        fmaxf(fmaxf(share_of_blocks * costs.last_part, fminf(load.rows / 8, share_of_blocks)), FEWEST_BLOCKS);
    const float most = fmaxf(fewest, blocks_after_for_an_sm);
    const int blocks = load.longest;
    if ((blocks - most) * costs.light_block <= costs.to_meet) return 1;
    return min(max(__float2int_ru(__fdividef(blocks, most) - 0.25f), 1), most_parts(blocks));
  }

  __forceinline__ int count_heavy_parts(int blocks) const {
    return min(max(__float2int_ru(blocks * heavy_parts_a_block - 0.05f), 1), most_parts(blocks));
  }

 private:
  // Each lane tries a number of parts for the longest tiles: the small numbers, then those that make whole quarter
  // waves.
  __forceinline__ void cut_heavy_tiles(const Step& step, const Survey& survey, const StepCosts& costs) {
    const auto over = [](float a, float b) { return __fdividef(a, b); };
    const int lane = threadIdx.x % 32;
    const float sms = gridDim.x, heads = step.kv_heads.value, longest = max(survey.longest_heavy, 1u);
    const float tiles = max(survey.heavy_tiles, 1u) * heads, blocks = survey.blocks[HEAVY] * heads;
    const float rows = over(survey.heavy_rows * heads, tiles);
    const float light = (survey.blocks[LIGHT] * costs.light_block + survey.light_tiles * costs.to_start) * heads;
    const float dram = survey.cached_blocks * heads * costs.dram_block;
    const bool are_even = blocks >= 0.8f * tiles * longest;
    const float long_tiles = are_even ? tiles : fmaxf(over(blocks, longest), 1.f);

    const float wanted = lane < 16 ? lane + 1 : floorf(over((lane - 15) * 0.25f * sms, long_tiles) + 0.001f);
    const float parts = fmaxf(fminf(wanted, most_parts(longest)), 1.f), pieces = long_tiles * parts;
    const float fixed = costs.to_start + (parts > 1.f) * costs.to_leave * rows / TILE_ROWS;
    const float piece = ceilf(over(longest, parts) - 0.001f) + fixed, work = blocks + fmaxf(pieces, tiles) * fixed;
    const float least = fmaxf(dram, over(work + light, sms));
    // Equal pieces with little beside them run in waves. Compute and DRAM then overlap, but not wholly.
    const float full_waves = ceilf(over(pieces, sms) - 0.001f) - 1.f;
    const float waves = piece + full_waves * fmaxf(piece, over(dram * sms, pieces));
    const float in_waves = fmaxf(least + fixed, waves) + 0.25f * fminf(dram + fixed, waves);
    // Otherwise SMs idle for part of a piece at the end, unless DRAM sets the pace and the light queue ends last.
    const float idle = dram * sms > 1.2f * (work + light) && light > work ? 0.05f : 0.3f;
    const float time = are_even && light < 0.1f * work ? in_waves : fmaxf(least + idle * piece, piece);
    const bool fits = parts == 1.f || (are_even ? 1.f : 1.5f) * pieces * rows <= step.splits.heavy_rows;
    const float merging = costs.to_meet + (pieces + 2.f * long_tiles) * rows / TILE_ROWS * costs.to_merge;
    const unsigned rank = fits ? __float_as_uint(time + (parts > 1.f) * merging) & ~31u | lane : ~0u;
    const int best = __reduce_min_sync(WHOLE_WARP, rank) % 32;

    // Pieces that there is time for only once or twice must all start at once.
    const float turns = floorf(over(time, piece) + 0.001f);
    const float share = fmaxf(over(sms * work, work + light), turns <= 2.f ? over(pieces, turns) : 0.f);
    const float spare = dram * sms > work + light ? fminf(costs.spare_sms * sms, fmaxf(pieces, tiles)) : 0.f;
    const int beside_light = min(__float2int_ru(fmaxf(share, spare)), gridDim.x);
    heavy_sms = survey.has(LIGHT) ? __shfl_sync(WHOLE_WARP, beside_light, best) : gridDim.x;
    heavy_parts_a_block = __shfl_sync(WHOLE_WARP, over(parts, longest), best);
  }
};

}  // namespace ok
