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
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("fence.acq_rel.gpu;" ::: "memory");  // half a microsecond slower, but older compilers lack the other
#endif
}

// In place of the wait, for a kernel that needs only what the previous one had waited for. So it takes each SM that the
// previous one leaves. One of its threads must still wait before it ends, as later kernels wait only for this one.
__forceinline__ void run_beside_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  forget_early_reads();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace ok
