// Softmax along one axis of any layout, a warp a row. Constant: Elem.
#include <oprkit/params.cuh>
#include <oprkit/row_softmax.cuh>

using namespace ok;

struct Params {
  Axes axes;  // all but the softmax's
  long long count;
  TensorRef dst;
  TensorRef src;
  long long width;
  long long dst_step;
  long long src_step;
};

extern "C" __global__ void softmax_warp(const __grid_constant__ Params p) {
  for (long long row = thread_in_grid() / 32; row < p.count; row += threads_in_grid() / 32) {
    long long at[2];
    locate_element(p.axes, row, {&p.dst, &p.src}, at);
    warp_softmax(
        p.width, minus_infinity(), [&](long long i) { return to_float(element<Elem>(p.src)[at[1] + i * p.src_step]); },
        [&](long long i, float weight) { element<Elem>(p.dst)[at[0] + i * p.dst_step] = from_float<Elem>(weight); });
  }
}
