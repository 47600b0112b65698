// The plan of a step, which every block makes alike from the lengths.
//
// Sequences of few rows are bound by memory, and form the thin queue. The others form the wide one. Each queue starts with
// its share of the SMs, so that both kinds of work run side by side. Times count the blocks of keys that a full tile meets.
#pragma once
#include "../shared/key_splits.cuh"
#include "step_problem.cuh"

namespace ok {

__forceinline__ int most_parts(int blocks) { return min(max(blocks / FEWEST_BLOCKS, 1), MOST_PARTS); }  // as in step_workspace.py

// The first five are times.
struct StepCosts {
  float thin_block;      // of a thin tile, on one SM
  float dram_block;      // to read a block, for the whole GPU
  float to_start;        // a wide tile
  float to_leave;        // a full tile's rows for the merge
  float to_merge;        // those rows, for the whole GPU
  float thin_parts;      // an SM's share of the keys, over a part at the thin queue's end
  float thin_speedup;    // of an SM that has DRAM to itself
  float spare_sms;       // the share that DRAM does not need, if it sets the pace
  int keys_in_l2;        // for each KV head
  int blocks_in_flight;  // of a tile whose keys no other reads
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

  __forceinline__ bool is_thin() const { return rows <= THIN_ROWS; }
};

enum Queue { WIDE, THIN };

// In shared memory. Its sums only steer the plan, so an overflow costs only time.
struct Survey {
  unsigned blocks[2];
  unsigned first[2];  // of each queue's sequences
  unsigned end[2];
  unsigned cached_blocks;
  unsigned wide_tiles;
  unsigned wide_rows;
  unsigned longest_wide;

  __forceinline__ void clear() { *this = {{0, 0}, {~0u, ~0u}, {0, 0}, 0, 0, 0, 0}; }

  // By a whole block, a thread a sequence.
  __forceinline__ void take(const Step& step) {
    const int batch = step.problem.queries.batch;
#pragma unroll 1
    for (int index = threadIdx.x; index / 32 * 32 < batch; index += blockDim.x) {
      const SequenceLoad load(step, StepSequence(step, min(index, batch - 1)));
      const bool exists = index < batch && load.rows, is_wide = exists && !load.is_thin(), leads = threadIdx.x % 32 == 0;
      const auto add = [&](unsigned& total, unsigned own) {
        if (own = __reduce_add_sync(WHOLE_WARP, own); leads) atomicAdd(&total, own);
      };
#pragma unroll
      for (int queue = WIDE; queue <= THIN; ++queue) {
        const bool is_in = exists && load.is_thin() == queue;
        add(blocks[queue], is_in * unsigned(load.tiles) * load.typical);
        if (const unsigned members = __ballot_sync(WHOLE_WARP, is_in); members && leads) {
          atomicMin(&first[queue], index + __ffs(members) - 1), atomicMax(&end[queue], index + 32 - __clz(members));
        }
      }
      add(cached_blocks, exists * load.cached), add(wide_tiles, is_wide * load.tiles), add(wide_rows, is_wide * load.rows);
      if (const unsigned most = __reduce_max_sync(WHOLE_WARP, is_wide * load.longest); leads) atomicMax(&longest_wide, most);
    }
  }

  __forceinline__ bool has(int queue) const { return end[queue] > 0; }
};

struct StepPlan {
  int wide_sms;  // the first ones. The rest start with the thin queue
  float wide_parts_a_block;
  float thin_part_blocks;  // at that queue's end

  // By a whole warp.
  static __forceinline__ StepPlan make(const Step& step, const Survey& survey, const StepCosts& costs) {
    const float sms = gridDim.x, heads = step.kv_heads.value, cached = survey.cached_blocks * heads;
    StepPlan plan{0, 0.f, fmaxf(__fdividef(cached, sms * costs.thin_parts), FEWEST_BLOCKS)};
    if (survey.has(WIDE)) plan.cut_wide_tiles(step, survey, costs);
    return plan;
  }

  // Parts shrink towards the queue's end, so that the SMs finish together whatever the order of the lengths.
  __forceinline__ int count_thin_parts(int blocks, float blocks_after_for_an_sm, const StepCosts& costs) const {
    const float most = fmaxf(thin_part_blocks, blocks_after_for_an_sm * costs.thin_speedup);
    return min(max(__float2int_ru(__fdividef(blocks, most) - 0.25f), 1), most_parts(blocks));
  }

  __forceinline__ int count_wide_parts(int blocks) const {
    return min(max(__float2int_ru(blocks * wide_parts_a_block - 0.05f), 1), most_parts(blocks));
  }

 private:
  // Each lane tries a number of parts for the longest tiles: the small numbers, then those that make whole quarter waves.
  __forceinline__ void cut_wide_tiles(const Step& step, const Survey& survey, const StepCosts& costs) {
    const auto over = [](float a, float b) { return __fdividef(a, b); };
    const int lane = threadIdx.x % 32;
    const float sms = gridDim.x, heads = step.kv_heads.value, longest = max(survey.longest_wide, 1u);
    const float tiles = max(survey.wide_tiles, 1u) * heads, blocks = survey.blocks[WIDE] * heads;
    const float rows = over(survey.wide_rows * heads, tiles), thin = survey.blocks[THIN] * heads * costs.thin_block;
    const float dram = survey.cached_blocks * heads * costs.dram_block;
    const bool are_even = blocks >= 0.8f * tiles * longest;
    const float long_tiles = are_even ? tiles : fmaxf(over(blocks, longest), 1.f);

    const float wanted = lane < 16 ? lane + 1 : floorf(over((lane - 15) * 0.25f * sms, long_tiles) + 0.001f);
    const float parts = fmaxf(fminf(wanted, most_parts(longest)), 1.f), pieces = long_tiles * parts;
    const float fixed = costs.to_start + (parts > 1.f) * costs.to_leave * rows / TILE_ROWS;
    const float piece = ceilf(over(longest, parts) - 0.001f) + fixed, work = blocks + fmaxf(pieces, tiles) * fixed;
    const float least = fmaxf(dram, over(work + thin, sms));
    // Equal pieces with little beside them run in waves. Compute and DRAM then overlap, but not wholly.
    const float full_waves = ceilf(over(pieces, sms) - 0.001f) - 1.f;
    const float waves = piece + full_waves * fmaxf(piece, over(dram * sms, pieces));
    const float in_waves = fmaxf(least + fixed, waves) + 0.25f * fminf(dram + fixed, waves);
    // Otherwise SMs idle for part of a piece at the end, unless DRAM sets the pace and the thin queue ends last.
    const float idle = dram * sms > 1.2f * (work + thin) && thin > work ? 0.05f : 0.3f;
    const float time = are_even && thin < 0.1f * work ? in_waves : fmaxf(least + idle * piece, piece);
    const bool fits = parts == 1.f || (are_even ? 1.f : 1.5f) * pieces * rows <= step.splits.wide_rows;
    const float merging = costs.to_start + (pieces + 2.f * long_tiles) * rows / TILE_ROWS * costs.to_merge;
    const unsigned rank = fits ? __float_as_uint(time + (parts > 1.f) * merging) & ~31u | lane : ~0u;
    const int best = __reduce_min_sync(WHOLE_WARP, rank) % 32;

    // Pieces that there is time for only once or twice must all start at once.
    const float turns = floorf(over(time, piece) + 0.001f);
    const float share = fmaxf(over(sms * work, work + thin), turns <= 2.f ? over(pieces, turns) : 0.f);
    const float spare = dram * sms > work + thin ? fminf(costs.spare_sms * sms, fmaxf(pieces, tiles)) : 0.f;
    const int beside_thin = min(__float2int_ru(fmaxf(share, spare)), gridDim.x);
    wide_sms = survey.has(THIN) ? __shfl_sync(WHOLE_WARP, beside_thin, best) : gridDim.x;
    wide_parts_a_block = __shfl_sync(WHOLE_WARP, over(parts, longest), best);
  }
};

}  // namespace ok
