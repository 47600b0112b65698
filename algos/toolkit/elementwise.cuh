// A loop over tensors of one shape, in runs of RUN elements where they have such runs. elementwise.py makes the fields.
// Constant: RUN.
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

template <int N> struct Length { static constexpr int VALUE = N; };

// Calls visit(offsets, Length<n>) for each run, of n elements.
template <int TENSORS, class Visit>
__forceinline__ void for_each_run(const Elements& all, const TensorRef* const (&tensors)[TENSORS], Visit visit) {
  long long at[TENSORS];
  wait_for_previous_kernel();
  for (long long run = thread_in_grid(); run < all.runs; run += threads_in_grid()) {
    locate_element(all.axes, run * RUN, tensors, at);
    visit(at, Length<RUN>{});
  }
  for (long long index = all.runs * RUN + thread_in_grid(); index < all.count; index += threads_in_grid()) {
    locate_element(all.axes, index, tensors, at);
    visit(at, Length<1>{});
  }
}

}  // namespace ok
