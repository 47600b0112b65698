// A thread's part of the bias on one block of keys, in the order of its N accumulators. It is loaded apart from its
// use, so that it can arrive while the scores are computed.
#pragma once
#include "block_mask.cuh"

namespace ok {

// Whether it comes through staged_bias.cuh, which also depends on its strides.
__forceinline__ bool is_bias_staged(const ScoreRules& rules) { return STAGES_BIAS && rules.stages_bias; }

template <int N> class BiasBlock {
 public:
  // Nothing is read from key `keys` on.
  __forceinline__ void load(const ScoreRules& rules, const Query (&queries)[2], int first_key, int keys) {
    const int own_key = first_key + own_first_column();
    const BiasElem* const rows[2] = {queries[0].bias + own_key, queries[1].bias + own_key};
    const bool is_aligned =
        (reinterpret_cast<size_t>(rows[0]) | reinterpret_cast<size_t>(rows[1])) % (2 * sizeof(Bits)) == 0;
    if (__all_sync(WHOLE_WARP, is_aligned && rules.bias.stride[3] == 1 && first_key + 2 * N <= keys)) {
#pragma unroll
      for (int e = 0; e < N; e += 2) pairs_[e / 2] = *reinterpret_cast<const PairBits*>(rows[row_of(e)] + column_of(e));
    } else {
      const auto read = [&](int e) -> Pair {
        return bit_cast<Bits>(ScorePolicy::read_bias(rules, queries[row_of(e)], own_key + column_of(e), keys));
      };
#pragma unroll
      for (int e = 0; e < N; e += 2) pairs_[e / 2] = read(e) | read(e + 1) << 8 * sizeof(Bits);
    }
  }

  // The same where rows are the warp's 16 keys and columns are queries. `origin` is the bias of query 0 and key 0.
  __forceinline__ void load_turned(const ScoreRules& rules, const BiasElem* origin, int first_key, int keys,
                                   int first_query, int queries) {
    const long long query_step = rules.bias.stride[2], key_step = rules.bias.stride[3];
    const bool is_inside = first_key + 16 <= keys && first_query + 2 * N <= queries;
    const bool has_pairs = key_step == 1 && query_step % 2 == 0 && reinterpret_cast<size_t>(origin) % 4 == 0;
    if (sizeof(Bits) == 2 && __all_sync(WHOLE_WARP, is_inside && has_pairs)) {
      const BiasElem* row = origin + (first_query + own_row(0)) * query_step + first_key + own_first_column();
#pragma unroll
      for (int e = 0; e < N; e += 4, row += 8 * query_step) {
        pairs_[e / 2] = *reinterpret_cast<const unsigned*>(row),
                   pairs_[e / 2 + 1] = *reinterpret_cast<const unsigned*>(row + 8);
      }
      is_unturned_ = true;
    } else {
      const auto read = [&](int e) -> Pair {
        const int query = min(first_query + own_first_column() + column_of(e), queries - 1);
        return bit_cast<Bits>(origin[query * query_step + min(first_key + own_row(row_of(e)), keys - 1) * key_step]);
      };
#pragma unroll
      for (int e = 0; e < N; e += 2) pairs_[e / 2] = read(e) | read(e + 1) << 8 * sizeof(Bits);
    }
  }

  // These two take it from a tile of staged_bias.cuh. The warp's rows start at the tile's query or key `first`.
  template <class Tile> __forceinline__ void read(Tile& tile, int first) {
    if constexpr (STAGES_BIAS) tile.read_rows(pairs_, first);
  }

  template <class Tile> __forceinline__ void read_turned(Tile& tile, int first) {
    const int query = threadIdx.x % 8 + (threadIdx.x & 16) / 2, byte = 2 * (first + (threadIdx.x & 8));
#pragma unroll
    for (int e = 0; STAGES_BIAS && e < N; e += 8) {
      load_matrices_transposed(reinterpret_cast<unsigned (&)[4]>(pairs_[e / 2]), tile.at(query + column_of(e), byte));
    }
  }

  // After `load_turned` and before `at`, as late as can be, since it waits for the loads.
  __forceinline__ void finish_turning() {
    if (!is_unturned_) return;
#pragma unroll
    for (Pair& pair : pairs_) pair = transpose_matrix(pair);
  }

  __forceinline__ BiasElem at(int e) const {
    return bit_cast<BiasElem>(Bits(pairs_[e / 2] >> e % 2 * 8 * sizeof(Bits)));
  }

 private:
  using Bits = Unsigned<sizeof(BiasElem)>;
  using PairBits = Unsigned<2 * sizeof(BiasElem)>;
  using Pair = Unsigned<(sizeof(BiasElem) > 2 ? 8 : 4)>;

  Pair pairs_[N / 2];
  bool is_unturned_ = false;
};

// What is read for a block's scores while they are computed.
template <int N> struct BlockTerms {
  BiasBlock<N> bias;
  ShownScores shown;
};

}  // namespace ok
