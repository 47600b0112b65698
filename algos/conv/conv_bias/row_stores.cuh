// Stores of runs from the tensor cores, where four lanes have adjacent runs of one pixel.
// Constants: those of epilogue.cuh, and TRADES_ROWS, for a dst whose aligned pieces are narrow.
#pragma once
#include "epilogue.cuh"

namespace ok {

// In shared memory. Memory pays for each sector that a store touches, and a narrow piece of each lane's run would touch
// twenty. So the warp first trades its runs, and neighbouring lanes then store neighbouring pieces.
template <int N, int WARPS> class RowStores {
  static constexpr int PIECE = piece_of(N), PIECES = N / PIECE;
  static constexpr bool TRADES = TRADES_ROWS && N > 0;  // dependent, so that the other branch is not compiled

 public:
  // By a whole warp, of the first `count` channels.
  __forceinline__ void store(const Run<DstElem, N>& run, DstElem* first, int count) {
    if constexpr (TRADES) {
      Lane* const lanes = lanes_[threadIdx.x / 32 % WARPS];
      __syncwarp();
      lanes[threadIdx.x % 32] = {run, first, count};
      __syncwarp();
#pragma unroll
      for (int turn = 0; turn < PIECES; ++turn) {
        const Lane& lane = lanes[turn * (32 / PIECES) + threadIdx.x % 32 / PIECES];
        const int e = threadIdx.x % PIECES * PIECE;
        using Bits = Unsigned<PIECE * bytes_of<DstElem>>;
        if (e < lane.count) {
          *reinterpret_cast<Bits*>(lane.first + e) = reinterpret_cast<const Bits*>(lane.run.bits)[e / PIECE];
        }
      }
    } else {
      run.template store<PIECE>([&](int e) { return first + e; }, count);
    }
  }

 private:
  struct alignas(16) Lane {
    Run<DstElem, N> run;
    DstElem* first;
    int count;
  };
  static_assert(!TRADES || sizeof(Lane) <= 32);

  Choose<TRADES, Lane[WARPS][32], char> lanes_;
};

}  // namespace ok
