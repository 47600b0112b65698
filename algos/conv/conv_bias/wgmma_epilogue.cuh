// From a thread's accumulators to dst. Constants: those of epilogue.cuh, CONSUMERS, ROW_TILES, BLOCK_CHANNELS, and
// HAS_BORDERS, if src has a zero point and TMA pads it with zero bytes.
//
// A thread has two pixels, 8 apart, of each tile of 64, and RUN adjacent channels of each four runs.
#pragma once
#include <oprkit/pipeline.cuh>
#include "row_stores.cuh"
#include "tap_sums.cuh"

namespace ok {

constexpr int RUN = elements_a_word<Elem>, RUNS = BLOCK_CHANNELS / (4 * RUN), ROWS = 2 * ROW_TILES;

using Sums = Sum[ROW_TILES][BLOCK_CHANNELS / 2];
using Scatter = RowStores<RUN, 4 * CONSUMERS>;

// The block's output channels.
struct Columns {
  int group;
  int first_in_group;
  int first;
  int left;  // from the first to the end of the group
};

// Elements from one pixel to the next.
struct Pitches {
  long long dst;
  long long z;
};

// Among those of dst, or negative for none.
struct OwnPixels {
  int at[ROWS];
};

constexpr int pixel_offset(int row) { return row / 2 * 64 + row % 2 * 8; }
__forceinline__ int first_column(int run) { return RUN * (4 * run + threadIdx.x % 4); }

template <class T, int N> __forceinline__ T& sum_at(T (&sums)[ROW_TILES][N], int row, int run, int e) {
  return sums[row / 2][2 * RUN * run + e / 2 * 4 + row % 2 * 2 + e % 2];
}

// The zero point's corrections of the block's channels. The table's rows are padded to whole runs.
class Corrections {
 public:
  __forceinline__ Corrections(const ConvProblem& p, const TapSums& table, const Columns& columns)
      : p_(p), table_(table), columns_(columns) {}

  // With what padding would add if it were real zero. These loads run while the warpgroup waits for its turn or its
  // tile. In the epilogue they would cost up to a quarter of the time.
  __forceinline__ void start(Sums& sums, const int (&borders)[ROWS]) const {
    int any = 0;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) any |= borders[row];
    Run<int, RUN> cut[ROWS][RUNS];
    if (__any_sync(WHOLE_WARP, any)) {
#pragma unroll
      for (int i = 0; i < ROWS * RUNS; ++i) {
        const int* const first = place(borders[i / RUNS], i % RUNS);
        cut[i / RUNS][i % RUNS].load<4>([&](int e) { return first + e; }, borders[i / RUNS] ? RUN : 0);
      }
#pragma unroll
      for (int e = 0; e < ROWS * RUNS * RUN; ++e) {
        sum_at(sums, e / RUN / RUNS, e / RUN % RUNS, e % RUN) =
            p_.zero_point * cut[e / RUN / RUNS][e / RUN % RUNS].get(e % RUN);
      }
    } else {
#pragma unroll
      for (int e = 0; e < ROWS * RUNS * RUN; ++e) sum_at(sums, e / RUN / RUNS, e / RUN % RUNS, e % RUN) = 0;
    }
  }

  // After the products, so that real zero counts as 0, unless the biases see to that.
  __forceinline__ void add_offsets(Sums& sums) const {
    if (!IS_QUANTIZED || !table_.sums) return;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const auto all = Run<int, RUN>::from(place(0, run));
#pragma unroll
      for (int e = 0; e < ROWS * RUN; ++e) sum_at(sums, e / RUN, run, e % RUN) -= p_.zero_point * all.get(e % RUN);
    }
  }

 private:
  // A run past the last channel repeats the first.
  __forceinline__ const int* place(int border, int run) const {
    return sums_of(table_, border, columns_.group,
                   columns_.first_in_group + (first_column(run) < columns_.left ? first_column(run) : 0));
  }

  const ConvProblem& p_;
  const TapSums& table_;
  const Columns& columns_;
};

// In shared memory. With folded scales, a channel's value is (sum + bias) * scale.
struct alignas(16) BlockFactors {
  float scale[BLOCK_CHANNELS];
  Bias bias[BLOCK_CHANNELS];
  int may_overflow;  // whether int32 may not hold some sum + bias; cleared before `load`

  // By all consumers. `with_offsets`, the biases correct the sums for the zero point too.
  __forceinline__ void load(const ConvProblem& p, const TapSums& table, const Columns& columns, bool with_offsets,
                            const StreamState& state) {
    // This brings the table's first rows into L1. A later load would queue behind a whole ring of TMA's.
    constexpr int SECTORS = BLOCK_CHANNELS / 8, TURNS = ceil_div(16 * SECTORS, 128 * CONSUMERS);
    int warming[TURNS] = {};
#pragma unroll
    for (int turn = 0; turn < TURNS * HAS_BORDERS; ++turn) {
      const int sector = threadIdx.x - 128 + turn * 128 * CONSUMERS, border = sector / SECTORS,
                column = sector % SECTORS * 8;
      if (border < count_borders(table.cuts) && column < columns.left) {
        warming[turn] = *sums_of(table, border, columns.group, columns.first_in_group + column);
      }
    }
    for (int column = threadIdx.x - 128; column < BLOCK_CHANNELS; column += 128 * CONSUMERS) {
      const int nearest = min(column, columns.left - 1);
      const Bias own = HAS_FULL_BIAS ? 0 : read_bias(p, {}, columns.first + nearest);
      bias[column] = with_offsets
                         ? wrapped_sum(own, offset_of_sum(p, table, columns.group, columns.first_in_group + nearest))
                         : own;
      scale[column] = folded_scale(p, unit_of(p, columns.first + nearest, state));
      if (with_offsets && (own > p.folding.safe_bias || own < -p.folding.safe_bias)) atomicOr(&may_overflow, 1);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS * HAS_BORDERS; ++turn) {
      if (warming[turn] < -(1 << 30)) atomicOr(&may_overflow, 1);  // never, but a load stays only if it is used
    }
    named_barrier_sync<128 * CONSUMERS>(1);
  }
};

// A thread's channels of one run.
struct RunFactors {
  template <class T> struct alignas(16) Values {
    T at[RUN];
  };
  Values<float> scales;
  Values<Bias> biases;
};

__forceinline__ RunFactors read_run(const BlockFactors& factors, int run) {
  return {reinterpret_cast<const RunFactors::Values<float>&>(factors.scale[first_column(run)]),
          reinterpret_cast<const RunFactors::Values<Bias>&>(factors.bias[first_column(run)])};
}

__forceinline__ int count_channels(const Columns& columns, const OwnPixels& pixels, int row, int run) {
  if (piece_of(RUN) == RUN) {
    return pixels.at[row] >= 0 && first_column(run) < columns.left ? RUN : 0;  // it needs no register
  }
  return pixels.at[row] >= 0 ? columns.left - first_column(run) : 0;
}

// For any dtype, strides and bias.
__forceinline__ void write_exactly(const ConvProblem& p, const Columns& columns, const OwnPixels& pixels,
                                   const Sums& sums, const BlockFactors& block) {
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const auto [scales, biases] = read_run(block, run);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const int channel = columns.first + first_column(run), count = count_channels(columns, pixels, row, run);
      const Pixel pixel = find_pixel(p.result, unsigned(max(pixels.at[row], 0)));
      Sum own[RUN];
      Factors factors[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) own[e] = sum_at(sums, row, run, e), factors[e] = {biases.at[e], scales.at[e]};
      load_full_bias(factors, p, offset_of(p.bias, pixel), channel, count);
      store_dst(finish_run(p, own, factors, load_z<RUN>(p, offset_of(p.z, pixel), channel, count)), p,
                offset_of(p.dst, pixel), channel, count);
    }
  }
}

// For evenly spaced pixels of bytes or of Elem. It is made before the products, so that z loads under them. Where a sum
// plus its bias MAY_OVERFLOW int32, adding them takes the registers that read ahead.
template <bool MAY_OVERFLOW> class QuickEpilogue {
  static constexpr bool READS_AHEAD = !MAY_OVERFLOW;
  static constexpr bool KEEPS_FIRST_RUN = READS_AHEAD && !(HAS_BORDERS && HAS_Z && ROW_TILES * BLOCK_CHANNELS >= 256);
  static constexpr bool Z_READS_AHEAD =
      READS_AHEAD && ROW_TILES * BLOCK_CHANNELS <= 256 && piece_of(RUN) * bytes_of<Elem> >= 4;

 public:
  __forceinline__ QuickEpilogue(const ConvProblem& p, const Pitches& pitches, const Columns& columns,
                                const OwnPixels& pixels)
      : p_(p), pitches_(pitches), columns_(columns), pixels_(pixels) {
#pragma unroll
    for (int i = 0; i < Z_READS_AHEAD * HAS_Z * ROWS * RUNS; ++i) z_[i / RUNS][i % RUNS] = read_z(i / RUNS, i % RUNS);
  }

  // The first run's factors are read beforehand: shared memory is slow while another warpgroup multiplies.
  __forceinline__ void write(const Sums& sums, const RunFactors& of_first_run, const BlockFactors& factors,
                             Scatter& scatter) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const auto [scales, biases] = run == 0 && KEEPS_FIRST_RUN ? of_first_run : read_run(factors, run);
#pragma unroll
      for (int row = 0; row < ROWS * HAS_Z * (READS_AHEAD && !Z_READS_AHEAD); ++row) z_[row][run] = read_z(row, run);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        if (HAS_Z && !READS_AHEAD) z_[row][run] = read_z(row, run);
        float values[RUN];
#pragma unroll
        for (int e = 0; e < RUN; ++e) {
          const Sum sum = sum_at(sums, row, run, e);
          values[e] = MAY_OVERFLOW ? add_widely(sum, biases.at[e]) : sum + biases.at[e];
          if (IS_QUANTIZED) values[e] = fmaf(values[e], scales.at[e], folded_zero(p_));
        }
        scatter.store(finished_quickly(p_, values, z_[row][run]), place<DstElem>(p_.dst, pitches_.dst, row, run),
                      count(row, run));
      }
    }
  }

 private:
  static __forceinline__ float add_widely(int sum, int bias) {
    const int unshared = sum ^ bias, half = (sum & bias) + (unshared >> 1);  // rounded down; it always fits
    return fmaf(half, 2.f, unshared & 1 ? 1.f : 0.f);
  }

  __forceinline__ int count(int row, int run) const { return count_channels(columns_, pixels_, row, run); }

  template <class T> __forceinline__ T* place(const TensorRef& image, long long pitch, int row, int run) const {
    return static_cast<T*>(image.data) + pixels_.at[row] * pitch + columns_.first + first_column(run);
  }

  __forceinline__ Run<ZElem, RUN> read_z(int row, int run) const {
    Run<ZElem, RUN> z;
    z.template load<piece_of(RUN)>([&](int e) { return place<ZElem>(p_.z, pitches_.z, row, run) + e; },
                                   count(row, run));
    return z;
  }

  const ConvProblem& p_;
  const Pitches& pitches_;
  const Columns& columns_;
  const OwnPixels pixels_;
  Run<ZElem, RUN> z_[ROWS][RUNS];
};

}  // namespace ok
