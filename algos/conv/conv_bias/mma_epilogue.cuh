// From a thread's sums to dst, in any format. Constants: FOLDS_SCALES, HAS_Z, HAS_FULL_BIAS, and DST_PIECE, the channels
// that are adjacent and aligned in both dst and z.
//
// A thread has two pixels, 8 apart, of each tile of 16, and RUNS runs of channels.
#pragma once
#include "mma_tiles.cuh"
#include "quick_steps.cuh"

namespace ok {

constexpr int ROWS = 2 * ROW_TILES, RUNS = 2 * COLUMN_TILES / RUN;

// A channel's constants. With folded scales its value is (sum + bias) * scale + excess. The bias is added as an integer,
// as it may cancel most of the sum, but only as much of it as cannot overflow.
struct alignas(16) Factors {
  Choose<is_same<BiasElem, int>, int, float> bias;
  float scale;
  float excess;

  __forceinline__ void set_bias(int value) { bias = value; }
  template <class T> __forceinline__ void set_bias(T value) { bias = to_float(value); }
};

// The bytes of one pixel's run.
template <class T> struct Run {
  static constexpr int BYTES = bytes_of<T>, PIECE = DST_PIECE < RUN ? DST_PIECE : RUN, PIECE_BYTES = PIECE * BYTES;
  struct alignas(PIECE_BYTES) Piece { Unsigned<PIECE_BYTES < 4 ? PIECE_BYTES : 4> at[ceil_div(PIECE_BYTES, 4)]; };

  unsigned bits[RUN * BYTES / 4] = {};

  __forceinline__ T get(int e) const { return bit_cast<T>(Unsigned<BYTES>(bits[e * BYTES / 4] >> e * BYTES % 4 * 8)); }
  __forceinline__ void put(int e, T x) { bits[e * BYTES / 4] |= unsigned(bit_cast<Unsigned<BYTES>>(x)) << e * BYTES % 4 * 8; }

  // Both take the pieces among the first `count` channels.
  __forceinline__ void load(const TensorRef& image, long long pixel, int channel, int count) {
#pragma unroll
    for (int e = 0; e < RUN; e += PIECE) {
      const Piece piece = e < count ? *find(image, pixel, channel + e) : Piece{};
#pragma unroll
      for (int i = 0; 4 * i < PIECE_BYTES; ++i) bits[e * BYTES / 4 + i] |= unsigned(piece.at[i]) << e * BYTES % 4 * 8;
    }
  }

  __forceinline__ void store(const TensorRef& image, long long pixel, int channel, int count) const {
#pragma unroll
    for (int e = 0; e < RUN; e += PIECE) {
      Piece piece;
#pragma unroll
      for (int i = 0; 4 * i < PIECE_BYTES; ++i) piece.at[i] = bits[e * BYTES / 4 + i] >> e * BYTES % 4 * 8;
      if (e < count) *find(image, pixel, channel + e) = piece;
    }
  }

  static __forceinline__ Piece* find(const TensorRef& image, long long pixel, int channel) {
    return reinterpret_cast<Piece*>(at<T>(image, {}, channel) + pixel);
  }
};

template <class Dst>
__forceinline__ Run<Dst> finish_run(const ConvProblem& p, const Sum (&sums)[RUN], const Factors (&factors)[RUN], const Run<Dst>& z) {
  Run<Dst> run;
  if constexpr (is_half_float<Dst>) {
    const auto value = [&](int e) {
      const float x = sums[e] + factors[e].bias;
      return activate_quickly(HAS_Z ? x + to_float(z.get(e)) : x);
    };
#pragma unroll
    for (int e = 0; e < RUN; e += 2) run.bits[e / 2] = pack_pair<Dst>(value(e), value(e + 1));
  } else if constexpr (FOLDS_SCALES) {
    const float to_steps = 1.f / p.dst_scale, z_factor = IN_STEPS ? p.z_scale / p.dst_scale : p.z_scale;
    const auto steps = [&](int e) {
      float x = fmaf(sums[e] + factors[e].bias, factors[e].scale, factors[e].excess);
      if constexpr (HAS_Z) x = fmaf(byte_of(z.bits[e / 4], e % 4), z_factor, x);
      return IN_STEPS ? activate_quickly(x) : activate_quickly(x) * to_steps;
    };
#pragma unroll
    for (int e = 0; e < RUN; e += 4) run.bits[e / 4] = pack_int8({steps(e), steps(e + 1), steps(e + 2), steps(e + 3)});
  } else {
#pragma unroll
    for (int e = 0; e < RUN; ++e) run.put(e, finished(p, sums[e], factors[e].bias, z.get(e), factors[e].scale, NONLINEARITY));
  }
  return run;
}

// In shared memory. What many threads need is worked out once, while the first stages load.
class Epilogue {
 public:
  // By the whole block, before a barrier.
  __forceinline__ void prepare(const ConvProblem& p, const Walk& walk, const Block& block, int safe_bias, const StreamState& state) {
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
    const int channel = block.first_channel + min(channel_of_column(threadIdx.x), block.channels - 1);
    Factors factors{};
    if (!HAS_FULL_BIAS && p.bias.data) factors.set_bias(*at<BiasElem>(p.bias, {}, channel));
    if (is_same<Elem, qint8_t>) factors.scale = unit_of(p, channel, state);
    if constexpr (FOLDS_SCALES) {
      const int whole = factors.bias, safe = min(max(whole, -safe_bias), safe_bias);
      if (IN_STEPS) factors.scale /= p.dst_scale;
      factors.set_bias(safe);
      factors.excess = whole == safe ? 0.f : (whole - safe) * factors.scale;
    }
    by_column_[threadIdx.x] = factors;
  }

  __forceinline__ void write(const ConvProblem& p, const Walk& walk, const Block& block, const Sums& sums) const {
    const int first_row = first_row_of_warp() + threadIdx.x % 32 / 4, rows_left = walk.pixels - block.first_pixel - first_row;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int column = first_column_of_warp() + 4 * RUN * run + threadIdx.x % 4 * 2;
      const int channel = block.first_channel + channel_of_column(column), count = block.channels - channel_of_column(column);
      // All of z comes first: dst may be z, so the compiler moves no load above a store.
      Run<DstElem> z[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS * HAS_Z; ++row) {
        z[row].load(p.z, in_z_[first_row + 8 * row], channel, 8 * row < rows_left ? count : 0);
      }
      Factors factors[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) factors[e] = by_column_[column + e / 2 * 8 + e % 2];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        Sum own[RUN];
#pragma unroll
        for (int e = 0; e < RUN; ++e) {
          own[e] = sums[row / 2][(RUN * run + e) / 2][row % 2 * 2 + e % 2];
          if (HAS_FULL_BIAS && e < count) factors[e].set_bias(at<BiasElem>(p.bias, {}, channel + e)[in_bias_[first_row + 8 * row]]);
        }
        finish_run(p, own, factors, z[row]).store(p.dst, in_dst_[first_row + 8 * row], channel, 8 * row < rows_left ? count : 0);
      }
    }
  }

 private:
  static __forceinline__ long long offset_of(const TensorRef& image, const Pixel& pixel) {
    return pixel.batch * image.stride[0] + pixel.h * image.stride[2] + pixel.w * image.stride[3];
  }

  Factors by_column_[BLOCK_CHANNELS];
  long long in_dst_[BLOCK_PIXELS];  // each row's pixel, as an offset in elements
  long long in_z_[BLOCK_PIXELS];
  long long in_bias_[BLOCK_PIXELS];
};

}  // namespace ok
