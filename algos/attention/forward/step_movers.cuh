// The warps of a step's block that compute nothing: they pick tiles, load keys and values, check them and widen them.
#pragma once
#include "step_shared.cuh"

namespace ok {

// The next tile is drawn when this many blocks are left to load. Drawn earlier, it might miss an SM that is free
// sooner.
constexpr int BLOCKS_OF_NOTICE = 3;

__device__ const float UNIT_SCALE = 1.f;

__forceinline__ void pick_tiles(Shared& shared, const Params& p) {
  BlockCounters& counters = *reinterpret_cast<BlockCounters*>(p.state.counters);
  const bool leads = threadIdx.x == 0;
  if (leads) counters.start();
  StepPicker picker(p.step, p.costs, shared.survey, shared.plan, shared.window, counters);
  const auto pick = [&] {
    const StepTile tile = picker.next();
    if (leads && tile.batch < 0) shared.merges = picker.has_split();
    return tile;
  };
  unsigned loaded = 0;
  const auto share_out = [&](const StepTile& tile) {
    if (const int lane = threadIdx.x % 32; lane < CONSUMERS) {
      shared.work[&tile - shared.tiles.tiles][lane] = picker.work_of(tile, lane);
    }
  };
  shared.tiles.fill(pick, share_out, [&](const StepTile& tile) {
    picker.list_if_split(tile);
    __syncwarp();
    shared.nearly_loaded.wait(loaded++ % 2);
  });
  if (picker.has_split()) {
    const bool waits = leads && counters.have_all_started();
    __syncwarp();
    meet_in_block();
    if (leads) shared.merge_share = counters.meet(waits);
    __syncwarp();
    meet_in_block();
  }
  if (leads) counters.leave();
}

// Of the block that was loaded last. Every lane arrives at the barrier.
__forceinline__ void load_token_scales(float* target, const TensorRef& scales, const PagedBlock& block,
                                       const PagedBoxes& boxes, Barrier& landed) {
#pragma unroll
  for (int first = 0; first < BLOCK_KEYS; first += 32) {
    const int row = first + threadIdx.x % 32;
    const TokenPlace place = PAGING == BY_BOXES ? boxes.find(block, row) : block.find(row);
    const float* const source = place.valid ? element<float>(scales, place.outer, place.row, block.head) : &UNIT_SCALE;
    if (row < BLOCK_KEYS) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target + row)), "l"(source)
                   : "memory");
    }
  }
  landed.arrive_after_copies();
}

template <int SCALES> constexpr int LOADING_ARRIVALS = (PAGING == BY_ROWS ? 32 : 1) + (SCALES == BY_TOKEN ? 32 : 0);

// Blocks run last to first, so that the masked ones come at the start.
template <int SIZE, bool GIVES_NOTICE, class Buffer, int SCALES>
__forceinline__ void load_blocks(Shared& shared, const Params& p, const SequenceMap& map, const TensorRef& pool,
                                 const TensorRef& scales, Buffer (&buffers)[STAGES], Ring<STAGES>& ring,
                                 Landing<SCALES>& landing) {
  Cursor<STAGES> at;
  shared.tiles.for_each_in_place([&](const StepTile& tile) {
    const Blocks blocks = tile.blocks.as_uniform();
    const int notice_block = blocks.next(blocks.first, BLOCKS_OF_NOTICE);
    PagedBlock paged{p.page_table,    tile.batch, tile.kv_head, blocks[blocks.last()].first_key,
                     tile.seen.begin, tile.keys};
    PagedBoxes boxes(p.page_size);
    if (PAGING == BY_BOXES) boxes.start(paged);
    if (GIVES_NOTICE && blocks.end <= notice_block) shared.nearly_loaded.arrive_warp();
#pragma unroll 1
    for (int block = blocks.last(); block >= blocks.first; block = blocks.previous(block), at.advance()) {
      if (GIVES_NOTICE && block == notice_block) shared.nearly_loaded.arrive_warp();
      paged.first_key = blocks[block].first_key;
      Barrier& landed = IS_QUANTIZED ? landing.landed[at.stage] : ring.full[at.stage];
      const auto wait_free = [&] {
        ring.wait_empty(at);
        // More in flight would only lengthen DRAM's queues, in which every other read waits too.
        const int in_flight = tile.count > LIGHT_ROWS ? p.costs.heavy_in_flight : p.costs.light_in_flight;
        if (tile.is_only && in_flight < STAGES) {
          Cursor<STAGES> earlier{at.stage, at.parity ^ 1};
          earlier.advance(STAGES - in_flight);
          (IS_QUANTIZED ? landing.landed[earlier.stage] : ring.full[earlier.stage]).wait(earlier.parity);
        }
      };
      if constexpr (PAGING == UNPAGED) {
        const BoxCorner from = find_corner(map, tile.batch, tile.kv_head, tile.key_start, tile.keys, paged.first_key);
        load_whole_block(buffers[at.stage], map, from, landed, wait_free);
      } else if constexpr (PAGING == BY_ROWS) {
        load_by_rows<Stored, SIZE>(buffers[at.stage], pool, paged, landed, wait_free);
      } else {
        boxes.load<Stored, SIZE>(buffers[at.stage], map, paged, landed, wait_free, tile.is_only ? FINAL : ONGOING);
      }
      if (SCALES == BY_TOKEN) load_token_scales(landing.scales[at.stage], scales, paged, boxes, landed);
    }
  });
}

// Whether the sequence has pages of its own where the first launch read those of the table's first row. By a whole
// warp.
__forceinline__ bool strays_from_prefix(const Params& p, int sequence) {
  const int pages = ceil_div(keys_of_prefix_pass(p.step), p.page_table.page_size);
  bool differs = false;
#pragma unroll 4
  for (int slot = threadIdx.x % 32; slot < pages; slot += 32) {
    differs |= *element<int>(p.page_table.entries, sequence, slot) != *element<int>(p.page_table.entries, 0, slot);
  }
  return __any_sync(WHOLE_WARP, differs);
}

__forceinline__ bool is_spoiled(const StepTile& tile, const Params& p) {
  if (tile.has_bad_length) return true;
  if (HAS_PREFIX && (tile.breaks_promise || (tile.has_prefix && tile.part == 0 && strays_from_prefix(p, tile.batch)))) {
    report(p.state, BAD_PREFIX, tile.batch);
    return true;
  }
  if (PAGING == UNPAGED || tile.seen.begin >= tile.seen.end) return false;
  const float scales =
      scale_of_head<KEY_SCALES>(p.scales.k, tile, p.state) + scale_of_head<VALUE_SCALES>(p.scales.v, tile, p.state);
  return finds_bad_page(p.page_table, tile.batch, tile.seen.begin, tile.seen.end, p.state) || scales != scales;
}

__forceinline__ void prefetch_query(const Step& step, const RowRun& rows, int row) {
  const auto start = reinterpret_cast<unsigned long long>(find_query(step, rows, row));
#pragma unroll
  for (int byte = 0; start && byte < HEAD_SIZE * bytes_of<QueryElem>; byte += 64) prefetch_line(start + byte);
}

// This warp has time to spare, so it also checks a tile while that is computed.
__forceinline__ void load_queries_and_check(Shared& shared, const Params& p) {
  Cursor<1> at;
  shared.tiles.for_each_in_place([&](const StepTile& tile) {
    const bool is_staged = stages_queries(tile);
    const auto wait_free = [&] { shared.q_ring.wait_empty(at); };
#pragma unroll 1
    for (int row = threadIdx.x % 32; (!is_staged || !HOLDS_QUERIES) && row < tile.count; row += 32) {
      prefetch_query(p.step, tile, row);
    }
    __syncwarp();
    if (is_staged) {
      wait_free();
#pragma unroll 1
      for (int first = 0; first < round_up(uniform(tile.count), 64); first += 32) {
        copy_rows<HEAD_SIZE * bytes_of<Elem>, FINAL>(shared.q, first,
                                                     find_query(p.step, tile, first + threadIdx.x % 32));
      }
      shared.q_ring.full[0].arrive_after_copies();
    }
    const int slot = &tile - shared.tiles.tiles;
    const bool spoils = is_spoiled(tile, p);
    if (elect_one()) shared.is_spoiled[slot] = spoils, shared.checked[slot].arrive();
    if (!is_staged) wait_free(), shared.q_ring.full[0].arrive();
    at.advance();
  });
}

// By a warpgroup, a thread a key. A thin tile's blocks stay as they are, but for their bad scales.
template <bool ARE_VALUES, class Buffer, int SCALES>
__forceinline__ void widen_block(const Params& p, const StepTile& tile, Buffer (&buffers)[STAGES], Ring<STAGES>& ring,
                                 Landing<SCALES>& landing, const Cursor<STAGES>& at) {
  const int row = threadIdx.x % 128;
  const bool stays = is_thin(tile);
  landing.landed[at.stage].wait(at.parity);
  if (row < BLOCK_KEYS) {
    float scale = 1.f;
    if (SCALES == BY_TOKEN) {
      // With the dtype's own scale, so that a value overflows only if its real one does.
      scale = checked_scale(landing.scales[at.stage][row], tile.batch, p.state) *
              (ARE_VALUES ? p.step.problem.value_scale : 1.f);
      landing.scales[at.stage][row] = scale;
    }
    const auto scaled = [=](unsigned pair) { return ARE_VALUES ? scaled_values(pair, scale, scale) : pair; };
    if (!stays) widen_in_place(buffers[at.stage], row, scaled);
  }
  if (!stays) fence_async_proxy();
  ring.full[at.stage].arrive();
}

__forceinline__ void widen_blocks(Shared& shared, const Params& p) {
  Cursor<STAGES> at;
  shared.tiles.for_each_in_place([&](const StepTile& tile) {
#pragma unroll 1
    for (int left = uniform(tile.blocks.count()); left > 0; --left, at.advance()) {
      widen_block<false>(p, tile, shared.k, shared.k_ring, shared.k_landing, at);
      widen_block<true>(p, tile, shared.v, shared.v_ring, shared.v_landing, at);
    }
  });
}

}  // namespace ok
