// A serving step for sm_90a: any mix of prompts, drafts and single tokens over pages, in one persistent launch.
//
// Every block plans the step from the lengths (step_plan.cuh). Its first warpgroup then moves data, a warp a job
// (step_movers.cuh). The next two compute (step_consumer.cuh), and at the end merge what was split (step_merge.cuh). A
// fourth widens quantised pages.
#include <oprkit/early_start.cuh>
#include "step_consumer.cuh"
#include "step_merge.cuh"
#include "step_movers.cuh"

using namespace ok;

constexpr bool IS_LEAN = VALUE_SIZE <= 64 || (VALUE_SIZE <= 128 && !HOLDS_QUERIES);
constexpr int CONSUMER_REGISTERS = !IS_QUANTIZED ? 232 : IS_LEAN ? 208 : 224;
constexpr int MOVER_REGISTERS = IS_QUANTIZED ? 256 - CONSUMER_REGISTERS : 40;

__forceinline__ void set_up(Shared& shared, const Params& p) {
  prefetch_map(p.k.map), prefetch_map(p.v.map);
  shared.tiles.init(3 + CONSUMER_WARPS + WIDENING_WARPS);
  shared.q_ring.init(32, CONSUMER_WARPS);
  shared.k_ring.init(IS_QUANTIZED ? 32 * WIDENING_WARPS : LOADING_ARRIVALS<UNSCALED>, CONSUMER_WARPS);
  shared.v_ring.init(IS_QUANTIZED ? 32 * WIDENING_WARPS : LOADING_ARRIVALS<UNSCALED>, CONSUMER_WARPS);
  for (Barrier& landed : shared.k_landing.landed) landed.init(LOADING_ARRIVALS<KEY_SCALES>);
  for (Barrier& landed : shared.v_landing.landed) landed.init(LOADING_ARRIVALS<VALUE_SCALES>);
  for (Barrier& checked : shared.checked) checked.init(1);
  shared.nearly_loaded.init(1);
  shared.survey.clear();
  publish_barrier_init();
}

// While the first tile is picked, the computing warps bring the used part of the page table into L2.
__forceinline__ void prefetch_page_table(const Params& p, int thread) {
#pragma unroll 1
  for (int sequence = blockIdx.x; PAGING != UNPAGED && sequence < p.step.problem.keys.batch; sequence += gridDim.x) {
    const int keys = find_sequence(p.step.problem.keys, sequence).length, slot = 16 * thread;
    if (1ll * slot * p.page_table.page_size < keys) {
      prefetch_line(reinterpret_cast<unsigned long long>(element<int>(p.page_table.entries, sequence, slot)));
    }
  }
}

// And then its queries, before the keys fill DRAM's queues.
__forceinline__ void prefetch_first_queries(Shared& shared, const Params& p, int thread) {
  shared.tiles.ring.wait_full({});
  const StepTile& tile = shared.tiles.tiles[0];
  if (tile.batch >= 0 && thread % 2 == 0) prefetch_query(p.step, tile, thread / 2);
  __syncwarp();
}

__forceinline__ void compute_and_merge(Shared& shared, const Params& p, int warp) {
  const int thread = threadIdx.x - 128;
  prefetch_page_table(p, thread);
  constexpr int COMPUTING = 32 * CONSUMER_WARPS;
  if (shared.survey.is_irregular && !is_prefix_pass(p.step)) {
    tend_to_batch(p.step.problem, p.state, blockIdx.x * COMPUTING + thread, gridDim.x * COMPUTING);
  }
  grow_registers<CONSUMER_REGISTERS>();
  prefetch_first_queries(shared, p, thread);
  Consumer consumer(shared, p, warp / 4 - 1);
  shared.tiles.for_each_in_place([&](const StepTile& tile) { consumer.compute(tile); });
  if (!uniform(shared.merges)) return;
  meet_in_block();
  meet_in_block();  // in between, the picking warp waits for the other blocks
  static_assert(MERGING_THREADS == COMPUTING && MERGING_THREADS * sizeof(RowPiece) <= sizeof(shared.v));
  merge_split_tiles(p.step, shared.merge_share, threadIdx.x - 128, reinterpret_cast<RowPiece*>(shared.v),
                    EXCHANGE_BARRIER);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_step(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) set_up(shared, p);
  __syncthreads();
  wait_for_previous_kernel();
  shared.survey.take(p.step);
  __syncthreads();
  if (warp == 0) {
    const StepPlan plan = StepPlan::make(p.step, shared.survey, p.costs);
    if (elect_one()) shared.plan = plan;
    __syncwarp();
  }

  if (warp < 4) {
    shrink_registers<MOVER_REGISTERS>();
    if (warp == 0) {
      pick_tiles(shared, p);
    } else if (warp == 1) {
      load_blocks<HEAD_SIZE, true>(shared, p, p.k, p.step.problem.k, p.scales.k, shared.k, shared.k_ring,
                                   shared.k_landing);
    } else if (warp == 2) {
      load_blocks<VALUE_SIZE, false>(shared, p, p.v, p.step.problem.v, p.scales.v, shared.v, shared.v_ring,
                                     shared.v_landing);
    } else {
      load_queries_and_check(shared, p);
    }
  } else if (warp < 4 + CONSUMER_WARPS) {
    compute_and_merge(shared, p, warp);
  } else if constexpr (IS_QUANTIZED) {
    shrink_registers<MOVER_REGISTERS>();
    widen_blocks(shared, p);
  }
}
