// Sets every element of any layout. Constant: Elem.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  Axes axes;
  long long count;
  TensorRef dst;
  float value;
};

extern "C" __global__ void fill_strided(const __grid_constant__ Params p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) {
    long long at[1];
    locate_element(p.axes, index, {&p.dst}, at);
    element<Elem>(p.dst)[at[0]] = from_float<Elem>(p.value);
  }
}
