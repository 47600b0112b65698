// What comes before and after the kernels that use exact_sums.cuh. Constants: Elem, of a table.
#include <oprkit/params.cuh>
#include "exact_sums.cuh"

using namespace ok;

struct ClearParams {
  long long* words;
  long long count;
};

extern "C" __global__ void clear_table_sums(const __grid_constant__ ClearParams p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) p.words[index] = 0;
}

struct RoundParams {
  ExactSums sums;
  int table;
  Axes axes;
  long long count;
  TensorRef gradient;
};

extern "C" __global__ void round_table_sums(const __grid_constant__ RoundParams p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) {
    long long offsets[1];
    locate_element(p.axes, index, {&p.gradient}, offsets);
    static_cast<Elem*>(p.gradient.data)[offsets[0]] = from_float<Elem>(finished_sum(p.sums, p.table, index));
  }
}
