// From a thread's accumulators to dst. Constants: ROW_TILES, BLOCK_CHANNELS, NONLINEARITY, HAS_Z.
//
// A thread has two pixels, 8 apart, of each tile of 64, and 16 adjacent channels of each run of 64.
#pragma once
#include "quick_steps.cuh"

namespace ok {

constexpr int RUNS = BLOCK_CHANNELS / 64, ROWS = 2 * ROW_TILES;

using Sums = int[ROW_TILES][BLOCK_CHANNELS / 2];

// The block's output channels.
struct Columns {
  int group;
  int first_in_group;
  int first;
  int left;  // from the first to the end of the group
};

// Bytes from one pixel to the next.
struct Pitches {
  long long dst;
  long long z;
};

// Among those of dst, or negative for none.
struct OwnPixels {
  int at[ROWS];
};

constexpr int pixel_offset(int row) { return row / 2 * 64 + row % 2 * 8; }
__forceinline__ int first_column(int run) { return 64 * run + threadIdx.x % 4 * 16; }

__forceinline__ int sum_at(const Sums& sums, int row, int run, int e) {
  return sums[row / 2][32 * run + e / 2 * 4 + row % 2 * 2 + e % 2];
}

__forceinline__ void write_exactly(const ConvProblem& p, const Columns& columns, const OwnPixels& pixels,
                                   const Sums& sums, const StreamState& state) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (pixels.at[row] < 0) continue;
    const Pixel pixel = find_pixel(p.result, unsigned(pixels.at[row]));
#pragma unroll
    for (int e = 0; e < 16 * RUNS; ++e) {
      const int column = first_column(e / 16) + e % 16;
      if (column < columns.left) finish(p, sum_at(sums, row, e / 16, e % 16), pixel, columns.first + column, state);
    }
  }
}

// A channel's value is (sum + bias) * scale. The bias is added as an integer, as it may cancel most of the sum.
struct alignas(16) Factors {
  float scale[BLOCK_CHANNELS];
  int bias[BLOCK_CHANNELS];
  int may_overflow;  // whether int32 may not hold some sum + bias; cleared before `load`

  __forceinline__ void load(const ConvProblem& p, const Columns& columns, int column, int safe_bias,
                            const StreamState& state) {
    const int channel = columns.first + min(column, columns.left - 1);
    bias[column] = p.bias.data ? *at<int>(p.bias, {}, channel) : 0;
    scale[column] = unit_of(p, channel, state) / (IN_STEPS ? p.dst_scale : 1.f);
    if (bias[column] > safe_bias || bias[column] < -safe_bias) atomicOr(&may_overflow, 1);
  }
};

// A thread's 16 channels of one run.
struct RunFactors {
  template <class T> struct alignas(16) Sixteen { T at[16]; };
  Sixteen<float> scales;
  Sixteen<int> biases;
};

__forceinline__ RunFactors read_run(const Factors& factors, int run) {
  return {reinterpret_cast<const RunFactors::Sixteen<float>&>(factors.scale[first_column(run)]),
          reinterpret_cast<const RunFactors::Sixteen<int>&>(factors.bias[first_column(run)])};
}

// int8 in whole words, with the scales folded into one factor. It is made before the products, so that z loads
// under them. Where a sum plus its bias MAY_OVERFLOW int32, adding them takes the registers that read ahead.
template <bool MAY_OVERFLOW> class FoldedEpilogue {
  static constexpr bool READS_AHEAD = !MAY_OVERFLOW;

 public:
  __forceinline__ FoldedEpilogue(const ConvProblem& p, const Pitches& pitches, const Columns& columns,
                                 const OwnPixels& pixels)
      : p_(p), pitches_(pitches), columns_(columns), pixels_(pixels) {
#pragma unroll
    for (int i = 0; i < READS_AHEAD * HAS_Z * ROWS * RUNS; ++i) {
      z_[i / RUNS][i % RUNS] = exists(i / RUNS, i % RUNS) ? *word_of(p.z, pitches.z, i / RUNS, i % RUNS) : Word{};
    }
  }

  // The first run's factors are read beforehand: shared memory is slow while another warpgroup multiplies.
  __forceinline__ void write(const Sums& sums, const RunFactors& of_first_run, const Factors& factors) const {
    const float to_steps = 1.f / p_.dst_scale, z_factor = IN_STEPS ? p_.z_scale / p_.dst_scale : p_.z_scale;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const auto [scales, biases] = run == 0 && READS_AHEAD ? of_first_run : read_run(factors, run);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const Word z = !HAS_Z ? Word{} : READS_AHEAD ? z_[row][run]
                                       : exists(row, run) ? *word_of(p_.z, pitches_.z, row, run) : Word{};
        Word word;
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) {
          float x[4];
#pragma unroll
          for (int i = 0, e = 4 * quad; i < 4; ++i, ++e) {
            x[i] = add(sum_at(sums, row, run, e), biases.at[e]) * scales.at[e];
            if constexpr (HAS_Z) x[i] = fmaf(byte_of(z.at[quad], i), z_factor, x[i]);
            x[i] = IN_STEPS ? activate_quickly(x[i]) : activate_quickly(x[i]) * to_steps;
          }
          word.at[quad] = pack_int8(x);
        }
        if (exists(row, run)) *word_of(p_.dst, pitches_.dst, row, run) = word;
      }
    }
  }

 private:
  struct alignas(16) Word { unsigned at[4]; };

  static __forceinline__ float add(int sum, int bias) {
    if (!MAY_OVERFLOW) return sum + bias;
    const int unshared = sum ^ bias, half = (sum & bias) + (unshared >> 1);  // rounded down; it always fits
    return fmaf(half, 2.f, unshared & 1 ? 1.f : 0.f);
  }

  __forceinline__ bool exists(int row, int run) const {
    return pixels_.at[row] >= 0 && first_column(run) < columns_.left;
  }

  __forceinline__ Word* word_of(const TensorRef& image, long long pitch, int row, int run) const {
    char* const pixel = static_cast<char*>(image.data) + pixels_.at[row] * pitch;
    return reinterpret_cast<Word*>(pixel + columns_.first + first_column(run));
  }

  const ConvProblem& p_;
  const Pitches& pitches_;
  const Columns& columns_;
  const OwnPixels pixels_;
  Word z_[ROWS][RUNS];
};

}  // namespace ok
