// Types for the fields of a kernel's parameter struct. Kernel.bind fills them.
#pragma once

namespace ok {

// Strides are in elements, and 0 on axes of length 1, which therefore broadcast. `data` is null for None.
struct TensorRef {
  void* data;
  long long stride[7];
};

template <class T, class... Index> __forceinline__ T* element(const TensorRef& tensor, Index... index) {
  long long offset = 0;
  int axis = 0;
  ((offset += index * tensor.stride[axis++]), ...);
  return static_cast<T*>(tensor.data) + offset;
}

// The shape that several TensorRefs are walked over together.
struct Axes {
  int count;
  long long size[7];
};

// Moves each tensor's offset to the element with this row-major `index`.
template <int N>
__forceinline__ void locate_element(const Axes& axes, unsigned long long index, const TensorRef* const (&tensors)[N],
                                    long long (&offsets)[N]) {
  for (int t = 0; t < N; ++t) offsets[t] = 0;
  for (int axis = axes.count - 1; axis >= 0; --axis) {
    const unsigned long long outer = axis == 0 ? 0 : index / axes.size[axis];
    const long long position = index - outer * axes.size[axis];
    for (int t = 0; t < N; ++t) offsets[t] += position * tensors[t]->stride[axis];
    index = outer;
  }
}

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct StreamState {
  int* faults;         // in the host's memory: a word of Fault bits, then one for each Fault, as `report` writes it
  int* counters;       // 1024, which no launch that may run at the same time has. They are zero, and to be left so
  int first_sequence;  // of the caller's batch, if this launch has only a part of it
};

enum Fault {
  BAD_LENGTH = 1,
  BAD_PAGE_NUMBER = 2,
  BAD_CACHE_LENGTH = 4,
  BAD_BEAM = 8,
  BAD_SCALE = 16,
  BAD_CACHE_SCALE = 32,
  BAD_PREFIX = 64,
  BAD_POSITION = 128,
  BAD_SLOT = 256
};

// handle.poll() raises for it, and names the sequence, token or channel `index`. A state of zeros reports nothing.
__forceinline__ void report(const StreamState& state, Fault fault, int index = -1) {
  volatile int* const words = state.faults;
#pragma unroll
  for (int bit = 0; 1 << bit <= BAD_SLOT; ++bit) {
    if (words && fault >> bit & 1) words[1 + bit] = index < 0 ? -1 : state.first_sequence + index + 1;
  }
}

__forceinline__ long long thread_in_grid() { return static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x; }
__forceinline__ long long threads_in_grid() { return static_cast<long long>(gridDim.x) * blockDim.x; }

}  // namespace ok
