// A thread's two rows of `draft_mask`, as bits in a register that the row's four lanes share out.
#pragma once
#include "../shared/fragments.cuh"

namespace ok {

class DraftRows {
 public:
  // If the sequence is a draft.
  __forceinline__ void load(int row, const TensorRef& mask, int batch, int query, int queries, int keys) {
    first_key_ = keys - queries;
    const int first = threadIdx.x % 4 * 16;
    const bool* seen = element<bool>(mask, batch, query, first);
#pragma unroll
    for (int bit = 0; bit < 16; ++bit, seen += mask.stride[2]) {
      const bool is_seen = first + bit < queries ? *seen : true;
      hidden_ |= is_seen ? 0 : 1u << 16 * row + bit;
    }
  }

  // By a whole warp.
  template <int N> __forceinline__ void hide(float (&scores)[N], KeyBlock<2 * N> block) const {
    if (block.first_key + 2 * N <= first_key_) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto of_lanes = [&](int lane) {
        return __byte_perm(__shfl_sync(WHOLE_WARP, hidden_, lane, 4), __shfl_sync(WHOLE_WARP, hidden_, lane + 1, 4),
                           row ? 0x7632 : 0x5410);
      };
      const unsigned long long bits = of_lanes(0) | static_cast<unsigned long long>(of_lanes(2)) << 32;
#pragma unroll
      for (int first = 0; first < N; first += 16) {
        const int column = block.first_key + own_first_column() + column_of(first) - first_key_;
        const unsigned run = column <= -32 || column >= 64 ? 0 : column < 0 ? bits << -column : bits >> column;
#pragma unroll
        for (int e = 0; e < 16 && first + e < N; ++e) {
          if (row_of(e) == row && run >> column_of(e) & 1) scores[first + e] = minus_infinity();
        }
      }
    }
  }

 private:
  unsigned hidden_ = 0;
  int first_key_ = 1 << 30;  // of the draft, if the sequence is one
};

}  // namespace ok
