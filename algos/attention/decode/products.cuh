// A warp's two matrix products over one tile. A "row" is one query of one head.
//
// Both products are transposed, K·Qᵀ and Vᵀ·Pᵀ, so that tokens and channels fill the MMA's side of 16 and the few rows
// its side of 8. Of each tile of 8 rows, lane l has rows 2 * (l % 4) and the next; element e of its scores and of its
// context belongs to row e % 2 of the two. Score e belongs to token l / 4 + 8 * (e / 2).
// Constants: Elem, ROW_TILES.
#pragma once
#include <oprkit/widen.cuh>
#include "token_tiles.cuh"

namespace ok {

constexpr int BLOCK_ROWS = 8 * ROW_TILES;

struct QueryTile {
  alignas(16) Elem rows[BLOCK_ROWS][HEAD_SIZE + 8];  // padded against bank conflicts
};

using Scores = float[ROW_TILES][4];

template <class T> class TensorCoreProducts {
  static constexpr int KEY_STEPS = ceil_div(HEAD_SIZE, mma_depth<T>);

 public:
  static constexpr int SUMS = 4 * ceil_div(VALUE_SIZE, 16);

  static __forceinline__ int channel_of(int e) {
    const int group = threadIdx.x % 32 / 4, half = e / 2 % 2;
    return e / 4 * 16 + (sizeof(ValueElem) == 1 ? 2 * group + half : group + 8 * half);
  }

  // Rows past the last repeat it.
  __forceinline__ TensorCoreProducts(const QueryTile& tile, int rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      const unsigned* const pairs = reinterpret_cast<const unsigned*>(tile.rows[min(8 * t + lane / 4, rows - 1)]);
      const auto pair = [pairs](int index) { return 2 * index < HEAD_SIZE ? pairs[index] : 0u; };
#pragma unroll
      for (int step = 0; step < KEY_STEPS; ++step) {
        if constexpr (sizeof(KeyElem) == 1) {
          // Widening a lane's four bytes pairs the even channels and the odd ones. Q follows that order.
          const unsigned low = pair(8 * step + lane % 4 * 2), high = pair(8 * step + lane % 4 * 2 + 1);
          q_[t][step][0] = __byte_perm(low, high, 0x5410);
          q_[t][step][1] = __byte_perm(low, high, 0x7632);
        } else {
          q_[t][step][0] = pair(8 * step + lane % 4);
          q_[t][step][1] = pair(8 * step + lane % 4 + 4);
        }
      }
    }
  }

  __forceinline__ void add_scores(Scores& scores, KeyTile& keys) const {
    // Each product waits for the one before it in its sum, so few rows take several sums.
    constexpr int SPARE_SUMS = ROW_TILES > 1 ? 0 : KEY_STEPS > 4 ? 3 : 1;
    float spare[SPARE_SUMS + 1][4] = {};
    for_each_fragment<false>(keys, [&](int step, const unsigned* fragment) {
      const int sum = step % (SPARE_SUMS + 1);
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        mma<T>(sum ? spare[sum] : scores[t], fragment, q_[t][step][0], q_[t][step][1]);
      }
    });
#pragma unroll
    for (int i = 4; i < 4 * (SPARE_SUMS + 1); ++i) scores[0][i % 4] += spare[i / 4][i % 4];
  }

  __forceinline__ void add_values(float (&context)[ROW_TILES][SUMS], const Scores& weights, ValueTile& values) const {
    unsigned by_row[ROW_TILES][2];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      by_row[t][0] = transpose_matrix(pack_pair<T>(weights[t][0], weights[t][1]));
      by_row[t][1] = transpose_matrix(pack_pair<T>(weights[t][2], weights[t][3]));
    }
    for_each_fragment<true>(values, [&](int step, const unsigned* fragment) {
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) mma<T>(context[t] + 4 * step, fragment, by_row[t][0], by_row[t][1]);
    });
  }

 private:
  // Calls use(step, fragment) with each 16 channels as an A operand: tokens by channels, or transposed.
  template <bool TRANSPOSE, class Tile, class Use> static __forceinline__ void for_each_fragment(Tile& tile, Use use) {
    constexpr bool IS_WIDE = is_same<typename Tile::Stored, T>;
    // An operand's quarters go down its rows first. They are loaded in that order, which saves moving their registers.
    constexpr bool BY_CHANNELS = TRANSPOSE && IS_WIDE;
    const int lane = threadIdx.x % 32, token = BY_CHANNELS ? lane % 8 + lane / 16 * 8 : lane % 16;
    const int half = BY_CHANNELS ? lane / 8 % 2 : lane / 16;
#pragma unroll
    for (int column = 0; column < Tile::HEAD_COLUMNS; column += 2) {
      const bool has_two = column + 1 < Tile::HEAD_COLUMNS;
      unsigned loaded[4];
      const void* const row = tile.at(token, 16 * has_two * half, 16 * column);
      TRANSPOSE ? load_matrices_transposed(loaded, row) : load_matrices(loaded, row);
      if constexpr (IS_WIDE) {
        if (!has_two) loaded[BY_CHANNELS ? 1 : 2] = loaded[3] = 0;
        use(column / 2, loaded);
      } else {
#pragma unroll
        for (int i = 0; i <= has_two; ++i) {
          const WidePairs first = widen<T>(loaded[2 * i], typename Tile::Stored{});
          const WidePairs second = widen<T>(loaded[2 * i + 1], typename Tile::Stored{});
          const unsigned fragment[4] = {first.even, TRANSPOSE ? first.odd : second.even,
                                        TRANSPOSE ? second.even : first.odd, second.odd};
          use(column + i, fragment);
        }
      }
    }
  }

  unsigned q_[ROW_TILES][KEY_STEPS][2];
};

// True float32, with FMAs. A float32 cache is twice the bytes, so they still keep up with memory.
template <class T> class FloatProducts {
 public:
  static constexpr int SUMS = 8 * ceil_div(VALUE_SIZE, 32);

  static __forceinline__ int channel_of(int e) { return e / 8 * 32 + threadIdx.x % 32 / 4 * 4 + e / 2 % 4; }

  __forceinline__ FloatProducts(const QueryTile& tile, int rows) {
    static_assert(ROW_TILES == 1 || !is_same<T, float>);
    for (int r = 0; r < 2; ++r) q_[r] = tile.rows[min(int(threadIdx.x % 4 * 2 + r), rows - 1)];
  }

  __forceinline__ void add_scores(Scores& scores, KeyTile& keys) const {
    const int token = threadIdx.x % 32 / 4;
#pragma unroll 4
    for (int channel = 0; channel < HEAD_SIZE; channel += 4) {
      const Four<KeyElem> k[2] = {four(keys, token, channel), four(keys, token + 8, channel)};
      const Four<T> q[2] = {*reinterpret_cast<const Four<T>*>(q_[0] + channel),
                            *reinterpret_cast<const Four<T>*>(q_[1] + channel)};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[0][e] += to_float(k[e / 2].at[i]) * q[e % 2].at[i];
      }
    }
  }

  __forceinline__ void add_values(float (&context)[ROW_TILES][SUMS], const Scores& weights, ValueTile& values) const {
#pragma unroll 2
    for (int token = 0; token < TILE_TOKENS; ++token) {
      const auto weight_of = [&](int r) {
        return __shfl_sync(WHOLE_WARP, token < 8 ? weights[0][r] : weights[0][2 + r], token % 8 * 4 + threadIdx.x % 4);
      };
      const float weight[2] = {weight_of(0), weight_of(1)};
#pragma unroll
      for (int first = 0; first < SUMS; first += 8) {
        const Four<ValueElem> v = four(values, token, min(channel_of(first), VALUE_SIZE - 4));
#pragma unroll
        for (int e = 0; e < 8; ++e) context[0][first + e] += weight[e % 2] * to_float(v.at[e / 2]);
      }
    }
  }

 private:
  template <class Stored> struct alignas(4 * sizeof(Stored)) Four {
    Stored at[4];
  };

  template <class Tile> static __forceinline__ auto four(Tile& tile, int token, int channel) {
    using Stored = typename Tile::Stored;
    return *static_cast<const Four<Stored>*>(tile.at(token, channel * sizeof(Stored)));
  }

  const T* q_[2];
};

template <class T> struct ProductsFor {
  using Type = TensorCoreProducts<T>;
};
template <> struct ProductsFor<float> {
  using Type = FloatProducts<float>;
};
using Products = ProductsFor<Elem>::Type;

}  // namespace ok
