// From a thread's sums to dst, in any format. A thread has two pixels, 8 apart, of each tile of 16, and RUNS runs of
// channels.
#pragma once
#include "mma_tiles.cuh"
#include "row_stores.cuh"
#include "tap_sums.cuh"

namespace ok {

constexpr int ROWS = 2 * ROW_TILES, RUNS = 2 * COLUMN_TILES / RUN;

// In shared memory. What many threads need is worked out once, while the first stages load.
class Epilogue {
 public:
  // By the whole block, before a barrier.
  __forceinline__ void prepare(const ConvProblem& p, const TapSums& tap_sums, const Walk& walk, const Block& block,
                               const StreamState& state) {
#pragma unroll
    for (int first = 0; first < BLOCK_PIXELS; first += THREADS) {
      const int row = first + threadIdx.x;
      if (BLOCK_PIXELS % THREADS && row >= BLOCK_PIXELS) break;
      const Pixel pixel = find_pixel(walk, min(block.first_pixel + row, walk.pixels - 1));
      in_dst_[row] = offset_of(p.dst, pixel);
      if (HAS_Z) in_z_[row] = offset_of(p.z, pixel);
      if (HAS_FULL_BIAS) in_bias_[row] = offset_of(p.bias, pixel);
    }
    static_assert(BLOCK_CHANNELS <= THREADS);
    if (threadIdx.x >= BLOCK_CHANNELS) return;
    const int channel = block.first_channel + min(channel_of_column<RUN>(threadIdx.x), block.channels - 1);
    Column column{read_factors(p, channel, state), offset_of_sum(p, tap_sums, 0, channel)};
    if (IS_QUANTIZED && !IS_EXACT) column.factors.bias = wrapped_sum(column.factors.bias, column.offset);
    columns_[threadIdx.x] = column;
  }

  __forceinline__ void write(const ConvProblem& p, const Walk& walk, const Block& block, const Sums& sums) {
    const int first_row = first_row_of_warp() + threadIdx.x % 32 / 4,
              rows_left = walk.pixels - block.first_pixel - first_row;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int column = first_column_of_warp() + 4 * RUN * run + threadIdx.x % 4 * 2;
      const int channel = block.first_channel + channel_of_column<RUN>(column);
      const auto count = [&](int row) {
        return 8 * row < rows_left ? block.channels - channel_of_column<RUN>(column) : 0;
      };
      // All of z comes first: dst may be z, so the compiler moves no load above a store.
      Run<ZElem, RUN> z[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS * HAS_Z; ++row) {
        z[row] = load_z<RUN>(p, in_z_[first_row + 8 * row], channel, count(row));
      }
      Factors factors[RUN];
      int offsets[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) {
        const Column own = columns_[column + e / 2 * 8 + e % 2];
        factors[e] = own.factors, offsets[e] = own.offset;
      }
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        Sum own[RUN];
#pragma unroll
        for (int e = 0; e < RUN; ++e) {
          own[e] = sums[row / 2][(RUN * run + e) / 2][row % 2 * 2 + e % 2];
          if (IS_QUANTIZED && IS_EXACT) own[e] += offsets[e];
        }
        load_full_bias(factors, p, in_bias_[first_row + 8 * row], channel, count(row));
        const Run<DstElem, RUN> result = finish_run(p, own, factors, z[row]);
        if (TRADES_ROWS) {
          stores_.store(result, at<DstElem>(p.dst, {}, channel) + in_dst_[first_row + 8 * row], count(row));
        } else {
          store_dst(result, p, in_dst_[first_row + 8 * row], channel, count(row));
        }
      }
    }
  }

 private:
  struct alignas(16) Column {
    Factors factors;
    int offset;  // for the zero point. With folded scales, the bias includes it
  };

  Column columns_[BLOCK_CHANNELS];
  long long in_dst_[BLOCK_PIXELS];  // each row's pixel, as an offset in elements
  long long in_z_[BLOCK_PIXELS];
  long long in_bias_[BLOCK_PIXELS];
  RowStores<RUN, THREADS / 32> stores_;
};

}  // namespace ok
