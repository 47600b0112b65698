// The mma kernel's tiles in shared memory, and each warp's part of their product.
// Constants: BLOCK_PIXELS, BLOCK_CHANNELS, WARPS_DOWN, WARPS_ACROSS, STEP_WORDS.
//
// A word is 16 bytes of a sum's terms, and a slice is the two words that one instruction takes.
#pragma once
#include <oprkit/mma_int8.cuh>
#include "columns.cuh"
#include "problem.cuh"

namespace ok {

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS, SLICES = STEP_WORDS / 2;
constexpr int WARP_PIXELS = BLOCK_PIXELS / WARPS_DOWN, WARP_CHANNELS = BLOCK_CHANNELS / WARPS_ACROSS;
constexpr int ROW_TILES = WARP_PIXELS / 16, COLUMN_TILES = WARP_CHANNELS / 8;
static_assert(WARP_PIXELS % 16 == 0 && WARP_CHANNELS % 16 == 0 && (STEP_WORDS == 4 || STEP_WORDS % 8 == 0));

using Sums = Sum[ROW_TILES][COLUMN_TILES][4];

// The block's part of dst.
struct Block {
  int first_pixel;
  int group;
  int first_channel;
  int channels;  // from the first to the end of the group
};

__forceinline__ int first_row_of_warp() { return threadIdx.x / 32 / WARPS_ACROSS * WARP_PIXELS; }
__forceinline__ int first_column_of_warp() { return threadIdx.x / 32 % WARPS_ACROSS * WARP_CHANNELS; }

// A thread's runs of adjacent channels are a word of dst long, if it has so many.
constexpr int RUN = elements_a_word<DstElem> < 2 * COLUMN_TILES ? elements_a_word<DstElem> : 2 * COLUMN_TILES;

// Swizzled, so that one word of eight adjacent rows covers all banks. The pattern repeats every eight rows.
constexpr int place_in_tile(unsigned row, unsigned word) {
  return row * STEP_WORDS + (word ^ (STEP_WORDS == 4 ? row / 2 % 4 : row % 8));
}

// One step of the sums, with a row for each pixel and for each column.
struct alignas(128) Stage {
  uint4 image[BLOCK_PIXELS * STEP_WORDS];
  uint4 filter[BLOCK_CHANNELS * STEP_WORDS];
};

// A warp's operands for one slice.
struct Fragments {
  unsigned image[ROW_TILES][4];
  unsigned filter[COLUMN_TILES / 2][4];  // of two tiles each

  __forceinline__ void read(const Stage& stage, int slice) {
    const int lane = threadIdx.x % 32;
    const uint4* const pixel = stage.image + place_in_tile(first_row_of_warp() + lane % 16, 2 * slice + lane / 16);
    const uint4* const column =
        stage.filter + place_in_tile(first_column_of_warp() + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) load_matrices(image[i], pixel + 16 * i * STEP_WORDS);
#pragma unroll
    for (int j = 0; j < COLUMN_TILES / 2; ++j) load_matrices(filter[j], column + 16 * j * STEP_WORDS);
  }

  __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
#pragma unroll
      for (int turn = 0; turn < ROW_TILES; ++turn) {
        const int i = j % 2 ? ROW_TILES - 1 - turn : turn;  // back and forth, so that each product reuses an operand
        mma<Elem>(sums[i][j], image[i], filter[j / 2][j % 2 * 2], filter[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace ok
