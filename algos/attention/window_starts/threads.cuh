// The first key that any query of each sequence sees, a thread a sequence.
#include "../shared/sequences.cuh"

using namespace ok;

struct Params {
  Sequences queries;
  Sequences keys;
  TensorRef starts;
  int keys_before;  // large when unbounded
  StreamState state;
};

extern "C" __global__ void window_starts_threads(const __grid_constant__ Params p) {
  report_bad_lengths(p.queries, p.state, thread_in_grid(), threads_in_grid());
  report_bad_lengths(p.keys, p.state, thread_in_grid(), threads_in_grid());
  for (long long b = thread_in_grid(); b < p.keys.batch; b += threads_in_grid()) {
    const int queries = find_sequence(p.queries, b).length, keys = find_sequence(p.keys, b).length;
    *element<int>(p.starts, b) = queries ? max(keys - queries - p.keys_before, 0) : keys;
  }
}
