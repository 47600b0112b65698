// Convolution as an implicit GEMM on the tensor cores of sm_80 and later: pixels by output channels, summed over taps
// and input channels. A block computes one tile. All its threads copy with cp.async, STAGES steps ahead, and all
// multiply.
// Other constants: MIN_BLOCKS, EPILOGUE_BYTES.
#include <oprkit/early_start.cuh>
#include "mma_epilogue.cuh"
#include "mma_loader.cuh"

using namespace ok;

struct Params {
  ConvProblem problem;
  Operands operands;
  Walk walk;
  Divisor tiles_across;
  Divisor tiles_a_group;
  int outputs;  // of one group of `operands`, which may be several of the problem's
  TapSums tap_sums;
  StreamState state;
};

// A sum of fewer steps gets only the stages that it fills.
struct Shared {
  Epilogue epilogue;
  Stage stages[STAGES];
};
static_assert(sizeof(Shared) <= EPILOGUE_BYTES + STAGES * sizeof(Stage) && STAGES >= 2 && SLICES % 2 == 0);

// Blocks that read the same pixels are neighbours, and so find them in L2.
__forceinline__ Block find_block(const Params& p) {
  const auto [down, across] = divide(blockIdx.x, p.tiles_across);
  const auto [group, tile] = divide(across, p.tiles_a_group);
  return {down * BLOCK_PIXELS, group, group * p.outputs + tile * BLOCK_CHANNELS, p.outputs - tile * BLOCK_CHANNELS};
}

// Each slice is read while the one before is multiplied. So the warps meet before a step's last slice, when its stage
// has been read and can be loaded again. Every step ends one group of copies, which may be empty.
__forceinline__ void multiply(Shared& shared, const Loader& loader, int steps, Sums& sums) {
  Fragments fragments[2];
  int stage = 0;
  const auto take_step = [&](bool is_last, auto refill) {
#pragma unroll
    for (int slice = 1; slice < SLICES; ++slice) {
      fragments[slice % 2].read(shared.stages[stage], slice);
      fragments[1 - slice % 2].multiply(sums);
    }
    if (!is_last) {
      wait_for_copy_groups<STAGES - 2>();
      __syncthreads();
      Stage& spent = shared.stages[stage];
      stage = stage == STAGES - 1 ? 0 : stage + 1;
      fragments[0].read(shared.stages[stage], 0);
      refill(spent);
      end_copy_group();
    }
    fragments[1].multiply(sums);
  };

  wait_for_copy_groups<STAGES - 1>();
  __syncthreads();
  fragments[0].read(shared.stages[0], 0);
  // Two loops, as a branch would keep the compiler from spreading the copies among the products.
#pragma unroll 1
  for (int ahead = STAGES; ahead < steps; ++ahead) take_step(false, [&](Stage& spent) { loader.load(spent, ahead); });
#pragma unroll 1
  for (int left = min(steps, STAGES); left > 0; --left) take_step(left == 1, [](Stage&) {});
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) conv_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const Block block = find_block(p);
  const Loader loader(p.operands, p.walk, block);
  const int steps = ceil_div(p.operands.words, STEP_WORDS);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < STAGES; ++step) {
    if (step < steps) loader.load(shared.stages[step], step);
    end_copy_group();
  }
  shared.epilogue.prepare(p.problem, p.tap_sums, p.walk, block, p.state);
  Sums sums = {};
  multiply(shared, loader, steps, sums);
  shared.epilogue.write(p.problem, p.walk, block, sums);
}
