// dst = a + b on any layouts. Constant: Elem.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  Axes axes;
  long long count;
  TensorRef dst;
  TensorRef a;
  TensorRef b;
};

extern "C" __global__ void add_strided(const __grid_constant__ Params p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) {
    long long at[3];
    locate_element(p.axes, index, {&p.dst, &p.a, &p.b}, at);
    const float sum = to_float(element<Elem>(p.a)[at[1]]) + to_float(element<Elem>(p.b)[at[2]]);
    element<Elem>(p.dst)[at[0]] = from_float<Elem>(sum);
  }
}
