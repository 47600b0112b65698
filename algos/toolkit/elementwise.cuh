// A loop over tensors of one shape, in runs of RUN elements where they have such runs. elementwise.py makes the fields.
// Constants: DstElem, RUN, AT_ONCE.
#pragma once
#include <oprkit/early_start.cuh>
#include <oprkit/params.cuh>
#include "quantized.cuh"

namespace ok {

struct Elements {
  Axes axes;
  long long count;
  long long runs;  // the elements after them go one by one
};

template <int N> struct Length {
  static constexpr int VALUE = N;
};

// dst is the first of the tensors. For each run, of n elements, `read(offsets, Length<n>)` loads the inputs, and
// `finish(inputs)` gives dst's run. A thread has AT_ONCE runs in flight.
template <int TENSORS, class Read, class Finish>
__forceinline__ void for_each_run(const Elements& all, const TensorRef* const (&tensors)[TENSORS], Read read,
                                  Finish finish) {
  long long at[AT_ONCE][TENSORS];
  const auto locate = [&](long long index, long long (&offsets)[TENSORS]) {
    if (all.axes.count > 1) return locate_element(all.axes, index, tensors, offsets);
    for (int t = 0; t < TENSORS; ++t) offsets[t] = index * tensors[t]->stride[0];
  };
  wait_for_previous_kernel();
  for (long long first = 1ll * blockIdx.x * blockDim.x * AT_ONCE + threadIdx.x; first < all.runs;
       first += threads_in_grid() * AT_ONCE) {
    decltype(read(at[0], Length<RUN>{})) inputs[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) locate(min(first + i * blockDim.x, all.runs - 1) * RUN, at[i]);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * blockDim.x < all.runs) inputs[i] = read(at[i], Length<RUN>{});
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * blockDim.x < all.runs) finish(inputs[i]).store(element<DstElem>(*tensors[0]) + at[i][0]);
    }
  }
  for (long long index = all.runs * RUN + thread_in_grid(); index < all.count; index += threads_in_grid()) {
    locate(index, at[0]);
    finish(read(at[0], Length<1>{})).store(element<DstElem>(*tensors[0]) + at[0][0]);
  }
}

}  // namespace ok
