// Softmax and its gradient along one axis of any layout, a warp a row. Constant: Elem.
#include <oprkit/params.cuh>
#include "../../toolkit/row_softmax.cuh"

using namespace ok;

struct Params {
  Axes axes;  // all but the softmax's
  long long count;
  TensorRef result;
  TensorRef source;  // logits going forward, and weights going backward
  TensorRef diff;    // unused going forward
  long long width;
  long long steps[3];  // of those tensors, along the softmax's axis
};

struct Row {
  const Params& p;
  long long at[3];

  __forceinline__ Row(const Params& p, long long index) : p(p) {
    locate_element(p.axes, index, {&p.result, &p.source, &p.diff}, at);
  }

  __forceinline__ void store(long long i, float x) const {
    element<Elem>(p.result)[at[0] + i * p.steps[0]] = from_float<Elem>(x);
  }
  __forceinline__ float source(long long i) const { return to_float(element<Elem>(p.source)[at[1] + i * p.steps[1]]); }
  __forceinline__ float diff(long long i) const { return to_float(element<Elem>(p.diff)[at[2] + i * p.steps[2]]); }
};

extern "C" __global__ void softmax_warp(const __grid_constant__ Params p) {
  for (long long index = thread_in_grid() / 32; index < p.count; index += threads_in_grid() / 32) {
    const Row row(p, index);
    const RowSoftmax softmax(p.width, minus_infinity(), [&](long long i) { return row.source(i); });
    for (long long i = threadIdx.x % 32; i < p.width; i += 32) row.store(i, softmax.probability(row.source(i)));
  }
}

extern "C" __global__ void softmax_backward_warp(const __grid_constant__ Params p) {
  for (long long index = thread_in_grid() / 32; index < p.count; index += threads_in_grid() / 32) {
    const Row row(p, index);
    float delta = 0.f;
    for (long long i = threadIdx.x % 32; i < p.width; i += 32) delta += row.source(i) * row.diff(i);
    delta = lanes_sum<32>(delta);
    for (long long i = threadIdx.x % 32; i < p.width; i += 32) row.store(i, row.source(i) * (row.diff(i) - delta));
  }
}
