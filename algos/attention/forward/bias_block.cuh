// A thread's part of the bias on one block of keys, in the order of its N accumulators. It is loaded apart from its use,
// so that it can arrive while the scores are computed.
#pragma once
#include "../shared/fragments.cuh"

namespace ok {

template <int N> class BiasBlock {
 public:
  // Nothing is read from key `keys` on.
  __forceinline__ void load(const ScoreRules& rules, const Query (&queries)[2], int first_key, int keys) {
    const int own_key = first_key + own_first_column();
    const BiasElem* const rows[2] = {queries[0].bias + own_key, queries[1].bias + own_key};
    const bool is_aligned = (reinterpret_cast<size_t>(rows[0]) | reinterpret_cast<size_t>(rows[1])) % (2 * sizeof(Bits)) == 0;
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

  __forceinline__ BiasElem at(int e) const { return bit_cast<BiasElem>(Bits(pairs_[e / 2] >> e % 2 * 8 * sizeof(Bits))); }

 private:
  using Bits = Unsigned<sizeof(BiasElem)>;
  using PairBits = Unsigned<2 * sizeof(BiasElem)>;
  using Pair = Unsigned<(sizeof(BiasElem) > 2 ? 8 : 4)>;

  Pair pairs_[N / 2];
};

}  // namespace ok
