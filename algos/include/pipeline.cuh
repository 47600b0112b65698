// sm_90 synchronisation: mbarriers, rings of buffers guarded by them, named barriers and register budgets.
#pragma once
#include "mma.cuh"

namespace ok {

// True in one lane of the calling warp.
__forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

struct Barrier {
  unsigned long long state;

  __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for the calling warp.
  __forceinline__ void arrive_warp() {
    if (elect_one()) arrive();
  }

  // Arrives once this thread's cp.async copies have landed.
  __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered `bytes`.
  __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // The same without arriving, so it must come before this thread's arrival.
  __forceinline__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  __forceinline__ void wait(int parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// One thread's place in a ring. It keeps counting across the tiles of a persistent block.
template <int STAGES> struct Cursor {
  int stage = 0;
  int parity = 0;

  // By at most STAGES.
  __forceinline__ void advance(int stages = 1) {
    if ((stage += stages) >= STAGES) {
      stage -= STAGES;
      parity ^= 1;
    }
  }

  __forceinline__ Cursor previous() const { return {stage ? stage - 1 : STAGES - 1, stage ? parity : parity ^ 1}; }

  // Any number of stages.
  __forceinline__ void skip(unsigned stages) {
    parity ^= (stage + stages) / STAGES & 1;
    stage = (stage + stages) % STAGES;
  }
};

template <int STAGES> struct Ring {
  Barrier full[STAGES];
  Barrier empty[STAGES];

  __forceinline__ void init(int writers, int readers) {
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }

  // The first pass round the ring falls through.
  __forceinline__ void wait_empty(const Cursor<STAGES>& at) { empty[at.stage].wait(at.parity ^ 1); }
  __forceinline__ void wait_full(const Cursor<STAGES>& at) { full[at.stage].wait(at.parity); }

  // Until every reader has released the stage before `at`.
  __forceinline__ void wait_released(const Cursor<STAGES>& at) {
    empty[at.previous().stage].wait(at.previous().parity);
  }

  // By a whole warp, which counts as one reader.
  __forceinline__ void release(Cursor<STAGES>& at) {
    empty[at.stage].arrive_warp();
    at.advance();
  }

  // Each lane counts as a reader. Racecheck needs that of lanes that read the stage with ordinary loads.
  __forceinline__ void release_by_lanes(Cursor<STAGES>& at) {
    empty[at.stage].arrive();
    at.advance();
  }
};

__forceinline__ void publish_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's ordinary writes to shared memory before reads by TMA or wgmma.
__forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int THREADS> __forceinline__ void named_barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

template <int THREADS> __forceinline__ void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

template <int REGISTERS> __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

}  // namespace ok
