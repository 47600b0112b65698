// For kernels bound with `starts_early`, whose launch and set-up overlap the end of the stream's previous kernel.
#pragma once

namespace ok {

// Every thread calls this before it writes global memory, or relies on what it reads there. The next kernel may start
// only after the wait, so it never overlaps any kernel but this one.
__forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// After the wait, in a kernel that made a guess from global memory before it: L1 may hold what was read then.
__forceinline__ void forget_early_reads() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
  asm volatile("fence.acq_rel.gpu;" ::: "memory");  // half a microsecond slower, but older compilers lack the other
#endif
}

// In shared memory. It tells a block whether there is time for a guess before the wait.
class PreviousKernel {
 public:
  // By a whole block. Its last warp waits and tells the others, which give up on it after about half a microsecond.
  template <int THREADS> __forceinline__ bool lingers() {
#if __CUDA_ARCH__ >= 900
    const unsigned barrier = __cvta_generic_to_shared(&barrier_);
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 32;" ::"r"(barrier) : "memory");
    __syncthreads();
    if (threadIdx.x >= THREADS - 32) {
      wait_for_previous_kernel();
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    }
    for (const unsigned start = clock(); __any_sync(~0u, unsigned(clock()) - start < PATIENCE);) {
      int has_ended;
      asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                   : "=r"(has_ended)
                   : "r"(barrier)
                   : "memory");
      if (__any_sync(~0u, has_ended)) return false;
    }
    return true;
#else
    return false;
#endif
  }

 private:
  static constexpr unsigned PATIENCE = 800;  // cycles
  unsigned long long barrier_;
};

// In place of the wait, for a kernel that needs only what the previous one had waited for. So it takes each SM that the
// previous one leaves. One of its threads must still wait before it ends, as later kernels wait only for this one.
__forceinline__ void run_beside_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  forget_early_reads();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace ok
