// int8 convolution as an implicit GEMM on Hopper: pixels by output channels, summed over taps and input channels.
//
// A block keeps BLOCK_CHANNELS output channels and walks over tiles of pixels. One thread loads, by TMA's im2col mode,
// while CONSUMERS warpgroups multiply and write out. The grid is [runs of channels, blocks that share each run].
// The CLUSTER blocks of a cluster have the same pixels, and each loads a part of them for all.
// Constants: CONSUMERS, CLUSTER, STEP_BYTES, STAGES, FILTER_SLOTS, FILTER_STAYS, SHARED_BYTES, FOLDS_SCALES, IN_STRIPS.
#include <oprkit/cluster.cuh>
#include <oprkit/early_start.cuh>
#include <oprkit/wgmma_int8.cuh>
#include "wgmma_epilogue.cuh"

using namespace ok;

constexpr int BLOCK_PIXELS = 64 * ROW_TILES * CONSUMERS;

struct Window {
  Pair taps;
  Pair pad;
  Pair stride;
  Pair dilation;
  int steps_a_tap;
};

// With IN_STRIPS, tiles run over the pixels of a staged image, and those whose window hangs over its edge are dropped.
struct Strips {
  const uint4* image;
  Pair extent;
  int pixels;
};

struct Params {
  TensorMap image;
  TensorMap filter;
  ConvProblem problem;
  Window window;
  Strips strips;
  Pitches pitches;
  StreamState state;
};

using ImageTile = Choose<IN_STRIPS, Strip<BLOCK_PIXELS, STEP_BYTES>, SwizzledTile<BLOCK_PIXELS, STEP_BYTES, STEP_BYTES>>;
using FilterTile = SwizzledTile<BLOCK_CHANNELS, STEP_BYTES, STEP_BYTES>;

struct Shared {
  ImageTile image[STAGES];
  FilterTile filter[FILTER_SLOTS];
  Factors factors;
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ Columns find_columns(const ConvProblem& p) {
  const int runs = ceil_div(p.outputs, BLOCK_CHANNELS), group = blockIdx.x / runs;
  const int first = (blockIdx.x - group * runs) * BLOCK_CHANNELS;
  return {group, first, group * p.outputs + first, p.outputs - first};
}

// Calls visit(first pixel, whether it is the block's first tile).
template <class Visit> __forceinline__ void for_each_tile(const Params& params, Visit visit) {
  const int pixels = IN_STRIPS ? params.strips.pixels : params.problem.pixels;
#pragma unroll 1
  for (int tile = blockIdx.y; tile * BLOCK_PIXELS < pixels; tile += gridDim.y) {
    visit(tile * BLOCK_PIXELS, tile == blockIdx.y);
  }
}

// The top left of the window of an output pixel.
__forceinline__ BoxCorner find_window(const Params& params, unsigned pixel) {
  const Pair &result = params.problem.result, &stride = params.window.stride, &pad = params.window.pad;
  const unsigned row = pixel / result.w, batch = row / result.h;
  return {{int(pixel - row * result.w) * stride.w - pad.w, int(row - batch * result.h) * stride.h - pad.h, int(batch)}};
}

// The pixels of dst that a thread has, when its first row of the tile is pixel `first`.
__forceinline__ OwnPixels find_own_pixels(const Params& params, int first) {
  const Pair &result = params.problem.result, &extent = params.strips.extent;
  OwnPixels own;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const int index = first + pixel_offset(row);
    if constexpr (IN_STRIPS) {
      const Pixel at = find_pixel(extent, unsigned(index));
      const bool exists = index < params.strips.pixels && is_inside(result, at.h, at.w);
      own.at[row] = exists ? (int(at.batch) * result.h + at.h) * result.w + at.w : -1;
    } else {
      own.at[row] = index < int(params.problem.pixels) ? index : -1;
    }
  }
  return own;
}

__forceinline__ BoxCorner find_filter_rows(const ConvProblem& p, const Columns& columns) {
  return {{columns.group * round_up(p.outputs, 64) + columns.first_in_group, 0, 0}};
}

__forceinline__ int count_steps(const Window& window) { return window.taps.h * window.taps.w * window.steps_a_tap; }

// Into L2, while the previous kernel finishes. The blocks that share a filter take its steps in turn.
__forceinline__ void prefetch_filter(const Params& params) {
  const BoxCorner rows = find_filter_rows(params.problem, find_columns(params.problem));
#pragma unroll 1
  for (int step = blockIdx.y; step < count_steps(params.window); step += gridDim.y) {
    prefetch_box(params.filter, step * STEP_BYTES, rows);
  }
}

__forceinline__ void load_tiles(Shared& shared, const Params& params) {
  const ConvProblem& p = params.problem;
  const Window& window = params.window;
  const Columns columns = find_columns(p);
  const int own_pixel = blockIdx.x % CLUSTER * BLOCK_PIXELS / CLUSTER;
  const BoxCorner filter_rows = find_filter_rows(p, columns);
  Cursor<STAGES> at;

  const auto load_image = [&](const BoxCorner& corner, int channel, int tap_w, int tap_h) {
    void* const target = reinterpret_cast<char*>(&shared.image[at.stage]) + own_pixel * STEP_BYTES;
    Barrier& full = shared.ring.full[at.stage];
    if (CLUSTER == 1) return load_pixels(target, params.image, channel, corner, tap_w, tap_h, full);
    multicast_pixels(target, params.image, channel, corner, tap_w, tap_h, full, (1 << CLUSTER) - 1);
  };
  const auto load_filter = [&](int step) {
    FilterTile& target = shared.filter[FILTER_STAYS ? step : at.stage];
    load_box(&target, params.filter, step * STEP_BYTES, filter_rows, shared.ring.full[at.stage]);
  };

  for_each_tile(params, [&](int first, bool is_first) {
    const BoxCorner corner = find_window(params, first + own_pixel);
    const bool loads_filter = is_first || !FILTER_STAYS;
    for (int i = 0, step = 0; i < window.taps.h; ++i) {
      for (int j = 0; j < window.taps.w; ++j) {
#pragma unroll 1
        for (int part = 0; part < window.steps_a_tap; ++part, ++step, at.advance()) {
          shared.ring.wait_empty(at);
          Barrier& full = shared.ring.full[at.stage];
          full.arrive_expecting(sizeof(ImageTile) + loads_filter * sizeof(FilterTile));
          if constexpr (IN_STRIPS) {
            const uint4* const strip = params.strips.image + first + i * params.strips.extent.w + part * STEP_BYTES / 16;
            load_bytes(&shared.image[at.stage], strip, sizeof(ImageTile), full);
          } else {
            load_image(corner, columns.group * p.inputs + part * STEP_BYTES, j * window.dilation.w, i * window.dilation.h);
          }
          if (loads_filter) load_filter(step);
        }
      }
    }
  });
  // The block must outlive the other blocks' arrivals at its barriers.
  for (int stage = 0; stage < (CLUSTER > 1) * STAGES; ++stage, at.advance()) shared.ring.wait_empty(at);
}

// `loaded` and `freed` are this warp's places in the ring.
__forceinline__ void multiply(Shared& shared, Sums& sums, int steps, int first_row, Cursor<STAGES>& loaded,
                              Cursor<STAGES>& freed) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, loaded.advance()) {
    shared.ring.wait_full(loaded);
    start_int8_products(sums, shared.image[loaded.stage], first_row, shared.filter[FILTER_STAYS ? step : loaded.stage],
                        step > 0);
    wgmma_wait_int8<1>(sums);
    if (step > 0) release_in_cluster<CLUSTER>(shared.ring, freed);
  }
  wgmma_wait_int8<0>(sums);
  release_in_cluster<CLUSTER>(shared.ring, freed);
}

__forceinline__ void consume_tiles(Shared& shared, const Params& params, int warp) {
  const ConvProblem& p = params.problem;
  const Columns columns = find_columns(p);
  if constexpr (FOLDS_SCALES) {
    for (int i = threadIdx.x - 128; i < BLOCK_CHANNELS; i += 128 * CONSUMERS) shared.factors.load(p, columns, i, params.state);
    named_barrier_sync<128 * CONSUMERS>(1);
  }

  const int steps = count_steps(params.window);
  const int first_row = warp / 4 * 64 * ROW_TILES;
  Cursor<STAGES> loaded, freed;
  for_each_tile(params, [&](int first, bool) {
    const OwnPixels pixels = find_own_pixels(params, first + first_row + warp % 4 * 16 + threadIdx.x % 32 / 4);
    Sums sums;
    if constexpr (FOLDS_SCALES) {
      const FoldedEpilogue epilogue(p, params.pitches, columns, pixels);
      multiply(shared, sums, steps, first_row, loaded, freed);
      epilogue.write(sums, shared.factors);
    } else {
      multiply(shared, sums, steps, first_row, loaded, freed);
      write_exactly(p, columns, pixels, sums, params.state);
    }
  });
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (1 + CONSUMERS), 1)
    conv_wgmma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    prefetch_map(p.image);
    prefetch_map(p.filter);
    shared.ring.init(1, 4 * CONSUMERS * CLUSTER);
    publish_barrier_init();
  }
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 1 && elect_one()) prefetch_filter(p);
  CLUSTER == 1 ? __syncthreads() : sync_cluster();
  wait_for_previous_kernel();

  if (warp < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<40>();
    if (warp == 0 && elect_one()) load_tiles(shared, p);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMERS == 2 ? 232 : 152>();
    consume_tiles(shared, p, warp - 4);
  }
}
