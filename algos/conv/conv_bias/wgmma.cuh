// Convolution as an implicit GEMM on Hopper: pixels by output channels, summed over taps and input channels.
//
// A block keeps BLOCK_CHANNELS output channels and walks over tiles of pixels. The first warpgroup loads, by TMA's
// im2col mode or in strips (wgmma_operands.py), while CONSUMERS others multiply and write out.
// The grid is [runs of channels, blocks that share each run].
// The CLUSTER blocks of a cluster have the same pixels, and each loads a part of them for all.
// Sharing the filter that way is no faster.
// A step is STEP_BYTES of one tap's channels, and a stage of the ring holds STEPS_A_STAGE of them.
// With SHARES_ROWS a stage is a row of taps, which read one tile of pixels, each one pixel further on.
// With IN_TURNS each warpgroup has tiles of its own, and writes one out while the next warpgroup multiplies.
// Other constants: STAGES, LOADERS, FILTER_SLOTS, FILTER_STAYS, SHARED_BYTES, IN_STRIPS, and with HAS_BORDERS,
// IS_DILATED.
#include <oprkit/cluster.cuh>
#include <oprkit/divisor.cuh>
#include <oprkit/early_start.cuh>
#include "wgmma_epilogue.cuh"
#include "wgmma_products.cuh"

using namespace ok;

constexpr int TEAM = IN_TURNS ? 1 : CONSUMERS;  // the warpgroups that share a tile
constexpr int BLOCK_PIXELS = 64 * ROW_TILES * TEAM;
// A loader must never find a stage two uses behind, which has the parity that it waits for. Warpgroups in turns may
// release out of order, so there each stage must always have the same loader.
static_assert(!IN_TURNS || STAGES % LOADERS == 0);

struct Window {
  Pair pad;
  Pair stride;
  Pair dilation;
  Divisor taps_a_row;
  Divisor steps_a_tap;
  int steps;
};

struct Params {
  TensorMap image;
  TensorMap filter;
  const uint4* staged;
  long long plane_words;  // of float strips
  ConvProblem problem;
  Window window;
  Walk walk;  // over dst, or where taps share a tile, the padded image; windows that hang over its edge are dropped
  Pitches pitches;
  StreamState state;
  TapSums tap_sums;
};

// The widest tile spills unless the loaders give it every register that they can.
constexpr bool IS_WIDEST = BLOCK_CHANNELS == 256 || ROW_TILES * BLOCK_CHANNELS > 256;
constexpr int CONSUMER_REGISTERS = CONSUMERS != 2 ? 160 : IS_WIDEST ? 240 : 232;
constexpr int LOADER_REGISTERS = CONSUMERS != 2 ? 32 : IS_WIDEST ? 24 : 40;
// NVRTC before 12.9 runs products one at a time if their sums were never assigned, though the first ignores them.
constexpr bool ASSIGNS_SUMS = __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9;
constexpr int IMAGES_A_STAGE = SHARES_ROWS ? 1 : STEPS_A_STAGE;
constexpr bool WALKS_PADDING = IN_STRIPS || SHARES_ROWS;

using ImageTile = Choose<IN_STRIPS, Choose<IS_QUANTIZED, Strip<BLOCK_PIXELS, STEP_BYTES>, CutStrip<BLOCK_PIXELS>>,
                         SwizzledTile<BLOCK_PIXELS + SHARES_ROWS * 1024 / STEP_BYTES, STEP_BYTES, STEP_BYTES>>;
using FilterTile = SwizzledTile<BLOCK_CHANNELS, STEP_BYTES, STEP_BYTES>;

struct Shared {
  FilterTile filter[FILTER_SLOTS];
  ImageTile image[STAGES][IMAGES_A_STAGE];
  BlockFactors factors;
  Scatter scatter;
  Ring<STAGES> ring;

  __forceinline__ FilterTile* filters_of(int stage, int first_step) {
    return filter + (FILTER_STAYS ? first_step : stage * STEPS_A_STAGE);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ Columns find_columns(const ConvProblem& p) {
  const int runs = ceil_div(p.outputs, BLOCK_CHANNELS), group = p.groups == 1 ? 0 : blockIdx.x / runs;
  const int first = (blockIdx.x - group * runs) * BLOCK_CHANNELS;
  return {group, first, group * p.outputs + first, p.outputs - first};
}

// The pixels of dst that a thread has, when its first row of the tile is pixel `first` of the walk.
__forceinline__ OwnPixels find_own_pixels(const Params& params, int first, int (&borders)[ROWS]) {
  const Pair& result = params.problem.result;
  OwnPixels own;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const int index = first + pixel_offset(row);
    const Pixel at = find_pixel(params.walk, index);
    const bool exists = index < params.walk.pixels && (!WALKS_PADDING || is_inside(result, at.h, at.w));
    own.at[row] = !exists ? -1 : WALKS_PADDING ? (int(at.batch) * result.h + at.h) * result.w + at.w : index;
    borders[row] = HAS_BORDERS && exists ? find_border<IS_DILATED>(params.problem, params.tap_sums, at.h, at.w) : 0;
  }
  return own;
}

template <int M, int BYTES>
__forceinline__ void load_strip(Strip<M, BYTES>& tile, const Params& params, int first, int tap, int part,
                                Barrier& full) {
  load_bytes(&tile, params.staged + first + tap * params.walk.width.value + part * BYTES / 16, sizeof(tile), full);
}

// At a stride of 2, even and odd rows are planes of their own. The planes of last words follow those.
template <int M>
__forceinline__ void load_strip(CutStrip<M>& tile, const Params& params, int first, int tap, int, Barrier& full) {
  const int planes = params.window.stride.h, plane = tap & (planes - 1), row = tap >> (planes - 1);
  const uint4* const words = params.staged + plane * params.plane_words + first + row * params.walk.width.value;
  load_bytes(&tile.first, words, sizeof(tile.first), full);
  load_bytes(tile.last, words + planes * params.plane_words + 3, sizeof(tile.last), full);
}

// Starts the loads of one step of the tile whose first pixel is `first`.
template <class Tile>
__forceinline__ void load_image(Tile& tile, const Params& params, int first_byte, int first, int step, Barrier& full) {
  const Window& window = params.window;
  const auto [tap, part] = divide(step, window.steps_a_tap);
  if constexpr (IN_STRIPS) {
    load_strip(tile, params, first, tap, part, full);
  } else {
    const int own_pixel = blockIdx.x % CLUSTER * BLOCK_PIXELS / CLUSTER, channel = first_byte + part * STEP_BYTES;
    const Pixel at = find_pixel(params.walk, first + own_pixel);
    const BoxCorner corner{
        {at.w * window.stride.w - window.pad.w, at.h * window.stride.h - window.pad.h, int(at.batch)}};
    const auto [i, j] = divide(tap, window.taps_a_row);
    const int down = i * window.dilation.h, across = j * window.dilation.w;
    void* const target = reinterpret_cast<char*>(&tile) + own_pixel * STEP_BYTES;
    if (CLUSTER == 1) return load_pixels(target, params.image, channel, corner, across, down, full);
    multicast_pixels(target, params.image, channel, corner, across, down, full, (1 << CLUSTER) - 1);
  }
}

// Step i of the stage that starts at `first_step`, in the packed filter's order: by row, by column, then by channels.
__forceinline__ int place_in_filter(const Window& window, int first_step, int i) {
  if (!SHARES_ROWS) return first_step + i;
  const auto [row, part] = divide(first_step / STEPS_A_STAGE, window.steps_a_tap);
  return (row * STEPS_A_STAGE + i) * window.steps_a_tap.value + part;
}

// The loaders take the stages in turn.
__forceinline__ void load_stages(Shared& shared, const Params& params, const Columns& columns, int loader) {
  const ConvProblem& p = params.problem;
  const BoxCorner filter_rows{{columns.group * round_up(p.outputs, 4 * RUN) + columns.first_in_group, 0, 0}};
  const int own_first = blockIdx.y * BLOCK_PIXELS;
  Cursor<STAGES> at{loader};
#pragma unroll 1
  for (int first = own_first, step = loader * STEPS_A_STAGE;; step += LOADERS * STEPS_A_STAGE, at.advance(LOADERS)) {
#pragma unroll 1
    for (; step >= params.window.steps; step -= params.window.steps) first += gridDim.y * BLOCK_PIXELS;
    if (first >= params.walk.pixels) break;
    const bool loads_filter = first == own_first || !FILTER_STAYS;
    Barrier& full = shared.ring.full[at.stage];
    shared.ring.wait_empty(at);
    full.arrive_expecting(sizeof(shared.image[0]) + loads_filter * STEPS_A_STAGE * sizeof(FilterTile));
#pragma unroll
    for (int i = 0; i < STEPS_A_STAGE; ++i) {
      const int place = place_in_filter(params.window, step, i);
      if (loads_filter) {
        load_box(shared.filters_of(at.stage, step) + i, params.filter, place * STEP_BYTES, filter_rows, full);
      }
      if (i < IMAGES_A_STAGE) {
        load_image(shared.image[at.stage][i], params, columns.group * p.inputs * bytes_of<Elem>, first, place, full);
      }
    }
  }
}

// `at` is this warp's place in the ring. It calls `then` once every product is started.
template <class Then>
__forceinline__ void multiply(Shared& shared, Sums& sums, int steps, int first_row, Cursor<STAGES>& at, Then then) {
  Cursor<STAGES> loaded = at;
  __builtin_assume(steps > 0);  // a way round the loop would make the compiler wait for each product
#pragma unroll 1
  for (int step = 0; step < steps; step += STEPS_A_STAGE, loaded.advance()) {
    shared.ring.wait_full(loaded);
    start_products<STEPS_A_STAGE, SHARES_ROWS ? STEP_BYTES : sizeof(ImageTile)>(
        sums, shared.image[loaded.stage][0], first_row, shared.filters_of(loaded.stage, step), HAS_BORDERS || step > 0);
    if (step == 0) continue;
    wait_for_products<1>(sums);
    release_in_cluster<CLUSTER>(shared.ring, at);
  }
  then();
  wait_for_products<0>(sums);
  release_in_cluster<CLUSTER>(shared.ring, at);
}

template <bool MAY_OVERFLOW> __forceinline__ void consume_tiles(Shared& shared, const Params& params) {
  const ConvProblem& p = params.problem;
  // Found again here: values that both copies of this loop share would spill.
  const Columns columns = find_columns(p);
  const int warp = uniform(threadIdx.x / 32 - 4);
  const RunFactors of_first_run = IS_EXACT ? RunFactors{} : read_run(shared.factors, 0);
  const Corrections corrections(p, params.tap_sums, columns);
  constexpr int TEAMS = CONSUMERS / TEAM;
  const int team = warp / 4 / TEAM, first_row = warp / 4 % TEAM * 64 * ROW_TILES;
  const int steps = params.window.steps, block_first = blockIdx.y * BLOCK_PIXELS, apart = gridDim.y * BLOCK_PIXELS;
  Sums zeroed_once = {};
  Cursor<STAGES> at;
  at.skip(team * (steps / STEPS_A_STAGE));
#pragma unroll 1
  for (int first = block_first + team * apart; first < params.walk.pixels; first += TEAMS * apart) {
    int borders[ROWS];
    const OwnPixels pixels = find_own_pixels(params, first + first_row + warp % 4 * 16 + threadIdx.x % 32 / 4, borders);
    Sums unassigned;
    Sums& sums = ASSIGNS_SUMS ? zeroed_once : unassigned;
    if (HAS_BORDERS) corrections.start(sums, borders);
    const auto multiply_in_turn = [&] {
      if (IN_TURNS && first != block_first) named_barrier_sync<256>(2 + team);
      multiply(shared, sums, steps, first_row, at, [&] {
        if (IN_TURNS && first + apart < params.walk.pixels) named_barrier_arrive<256>(team == TEAMS - 1 ? 2 : 3 + team);
      });
      if (IN_TURNS) at.skip((TEAMS - 1) * (steps / STEPS_A_STAGE));
      if (IS_EXACT || MAY_OVERFLOW) corrections.add_offsets(sums);
    };
    if constexpr (IS_EXACT) {
      multiply_in_turn();
      write_exactly(p, columns, pixels, sums, shared.factors);
    } else {
      QuickEpilogue<MAY_OVERFLOW> epilogue(p, params.pitches, columns, pixels);
      multiply_in_turn();
      epilogue.write(sums, of_first_run, shared.factors, shared.scatter);
    }
  }
  // The block must outlive the other blocks' arrivals at its barriers, of which these are the last.
  if (CLUSTER > 1 && warp == 0) shared.ring.wait_released(at);
}

// A block with a bias near the ends of int32 has a loop of its own: the usual one has no register for a flag.
__forceinline__ void consume(Shared& shared, const Params& params, const Columns& columns) {
  constexpr bool FOLDS_SCALES = IS_QUANTIZED && !IS_EXACT;
  shared.factors.load(params.problem, params.tap_sums, columns, FOLDS_SCALES, params.state);
  if constexpr (FOLDS_SCALES) {
    if (uniform(shared.factors.may_overflow)) {
      shared.factors.load(params.problem, params.tap_sums, columns, false, params.state);
      return consume_tiles<true>(shared, params);
    }
  }
  consume_tiles<false>(shared, params);
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (1 + CONSUMERS), 1)
    conv_wgmma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    if (!IN_STRIPS) prefetch_map(p.image);
    prefetch_map(p.filter);
    shared.factors.may_overflow = 0;
    shared.ring.init(1, 4 * TEAM * CLUSTER);
    publish_barrier_init();
  }
  const int warp = uniform(threadIdx.x / 32);
  const Columns columns = find_columns(p.problem);
  CLUSTER == 1 ? __syncthreads() : sync_cluster();
  wait_for_previous_kernel();

  if (warp < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<LOADER_REGISTERS>();
    if (warp < LOADERS && elect_one()) load_stages(shared, p, columns, warp);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    consume(shared, p, columns);
  }
}
