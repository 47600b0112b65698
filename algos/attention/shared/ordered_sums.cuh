// Sums of 64 x 64 floats to which several blocks each add a share, in an order that does not depend on timing.
//
// A warpgroup leaves its share in a SumPort, and a warp of its own passes it on by TMA. The first share is stored, and
// later ones are added in L2. For the last one the sum so far comes to the port, so the warpgroup finishes and rounds
// it. Nothing is cleared or converted by another kernel but one word a sum, its progress. A share may wait only for
// blocks that are running or done. So tiles are drawn from a counter, in the shares' order.
#pragma once
#include <oprkit/early_start.cuh>
#include <oprkit/tma.cuh>
#include "fragments.cuh"

namespace ok {

constexpr int SUM_SIDE = 64, SUM_FLOATS = SUM_SIDE * SUM_SIDE, SUM_BYTES = SUM_FLOATS * sizeof(float);
constexpr int ROUNDED_ROWS = 16;

// What is asked of the warpgroup.
enum Duty { HAND_OVER, ROUND, ADD_AND_ROUND };

// A warp touches only its own quarter. Floats lie in the threads' order, in global memory too.
union SumQuarter {
  float4 floats[SUM_FLOATS / 4 / 128][32];
  SwizzledTile<ROUNDED_ROWS, 128, 128> rounded[2];
};

struct SumSignals {
  Barrier invited;
  Barrier filled;
  Duty duty;

  __forceinline__ void init() { invited.init(1), filled.init(128); }  // each lane that reads the port arrives by itself
};

struct SumPort {
  SumQuarter (&quarters)[4];
  SumSignals& signals;
};

// The warpgroup's side.
template <class T> class SumGiver {
 public:
  // The finished sum is multiplied by `scale`.
  __forceinline__ void give(const SumPort& port, float (&share)[32], float scale) {
    SumQuarter& own = await_invitation(port);
    const int duty = uniform(port.signals.duty), lane = threadIdx.x % 32;
    if (duty == HAND_OVER) {
#pragma unroll
      for (int e = 0; e < 32; e += 4) own.floats[e / 4][lane] = {share[e], share[e + 1], share[e + 2], share[e + 3]};
    } else {
      unsigned pairs[16];
#pragma unroll
      for (int e = 0; e < 32; e += 4) {
        const float4 before = duty == ADD_AND_ROUND ? own.floats[e / 4][lane] : float4{0.f, 0.f, 0.f, 0.f};
        pairs[e / 2] = pack_pair<T>((before.x + share[e]) * scale, (before.y + share[e + 1]) * scale);
        pairs[e / 2 + 1] = pack_pair<T>((before.z + share[e + 2]) * scale, (before.w + share[e + 3]) * scale);
      }
      __syncwarp();
      own.rounded[0].write_rows_often(0, pairs);
    }
    report_filled(port);
  }

  // Two sums that nobody else adds to: 64 columns of each of these, from column 64 * SLAB on.
  template <int N>
  __forceinline__ void give_whole(const SumPort& port, const float (&a)[N], const float (&b)[N], int slab) {
    SumQuarter& own = await_invitation(port);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float* const sum = (which ? b : a) + 32 * slab;
      unsigned pairs[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) pairs[i] = pack_pair<T>(sum[2 * i], sum[2 * i + 1]);
      own.rounded[which].write_rows_often(0, pairs);
    }
    report_filled(port);
  }

 private:
  __forceinline__ SumQuarter& await_invitation(const SumPort& port) {
    port.signals.invited.wait(parity_);
    parity_ ^= 1;
    return port.quarters[threadIdx.x / 32 % 4];
  }

  static __forceinline__ void report_filled(const SumPort& port) {
    fence_async_proxy();
    port.signals.filled.arrive();
  }

  int parity_ = 0;
};

// One block's part in one sum. Once the share of rank r is in, the progress is r + 1. The first may have any rank.
struct Share {
  float* sum;
  int* progress;
  int rank;
  bool is_first;
  bool is_last;
};

// The passing warp's side. `store(quarter, first_row)` starts the stores of a quarter's rounded rows.
class SumPasser {
 public:
  // Without `keeps_order`, the shares between the first and the last are added as they come.
  __forceinline__ SumPasser(const SumPort& port, bool keeps_order) : port_(port), keeps_order_(keeps_order) {}

  // With `hurries`, earlier shares are announced later, which frees the port sooner.
  template <class Store> __forceinline__ void pass(const Share& share, bool hurries, Store store) {
    const bool fetches = share.is_last && !share.is_first;
    if (!fetches) invite(share.is_last ? ROUND : HAND_OVER);
    // The first look at the progress is under way while the share before is announced.
    const int seen = share.is_first ? 0 : read_progress(share.progress);
    if (!hurries && !fetches) announce();
    if (!share.is_first) await_progress(share.progress, seen, keeps_order_ || share.is_last ? share.rank : 1);
    if (fetches) invite(ADD_AND_ROUND, share.sum);
    if (!hurries) announce();
    send([&] {
      if (share.is_last) return store_quarters(store);
      share.is_first ? store_bytes(share.sum, port_.quarters, SUM_BYTES)
                     : add_floats(share.sum, port_.quarters, SUM_BYTES);
    });
    if (fetches) discard(share.sum);
    if (share.is_last) return;
    if (threadIdx.x % 32 == unannounced_) progress_ = share.progress, gain_ = share.is_first ? share.rank + 1 : 1;
    ++unannounced_;
  }

  template <class Store> __forceinline__ void pass_whole(Store store) {
    invite(ROUND);
    send([&] { store_quarters(store); });
  }

  // The shares passed so far. It must come before any wait for more work, as that work may be waiting for them.
  __forceinline__ void announce() {
    if (!unannounced_) return;
    if (elect_one()) complete_stores();
    __syncwarp();
    if (threadIdx.x % 32 < unannounced_) add_releasing(progress_, gain_);
    unannounced_ = 0;
  }

 private:
  __forceinline__ void invite(Duty duty, const float* fetched = nullptr) {
    if (elect_one()) {
      port_.signals.duty = duty;
      if (duty == ADD_AND_ROUND) {
        port_.signals.invited.arrive_expecting(SUM_BYTES);
        load_bytes(port_.quarters, fetched, SUM_BYTES, port_.signals.invited, FINAL);
      } else {
        port_.signals.invited.arrive();
      }
    }
  }

  __forceinline__ void await_progress(const int* progress, int seen, int needed) {
    while (uniform(seen) < needed) seen = read_progress(progress), announce();
    forget_early_reads();  // it makes the last look an acquiring one
    fence_async_global();
  }

  template <class Start> __forceinline__ void send(Start start) {
    port_.signals.filled.wait(parity_);
    parity_ ^= 1;
    if (elect_one()) start(), drain_stores();
    __syncwarp();
  }

  template <class Store> __forceinline__ void store_quarters(Store store) {
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) store(port_.quarters[quarter], ROUNDED_ROWS * quarter);
  }

  // So that L2 never writes a finished sum to DRAM.
  static __forceinline__ void discard(const float* sum) {
#pragma unroll
    for (int line = threadIdx.x % 32; line < SUM_BYTES / 128; line += 32) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(sum + line * 128 / sizeof(float)) : "memory");
    }
  }

  static __forceinline__ int read_progress(const int* word) {
    int value;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }

  static __forceinline__ void add_releasing(int* word, int gain) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(word), "r"(gain) : "memory");
  }

  const SumPort port_;
  const bool keeps_order_;
  int parity_ = 0;
  int unannounced_ = 0;  // lane i has the i-th of them
  int* progress_ = nullptr;
  int gain_ = 0;
};

}  // namespace ok
