// A dense batch to packed sequences, a warp a token. Constant: Elem.
#include <oprkit/numeric.cuh>
#include "../shared/sequences.cuh"

using namespace ok;

struct Params {
  TensorRef src;
  TensorRef dst;
  Sequences sequences;
  int heads;
  int head_size;
  StreamState state;
};

extern "C" __global__ void sequence_scatter_rows(const __grid_constant__ Params p) {
  report_bad_lengths(p.sequences, p.state, thread_in_grid(), threads_in_grid());
  for_each_lost_row<true>(p.sequences, thread_in_grid(), threads_in_grid(), [&](int row) {
    for (int i = 0; i < p.heads * p.head_size; ++i) {
      *element<Elem>(p.dst, row, i / p.head_size, i % p.head_size) = from_float<Elem>(not_a_number());
    }
  });
  const long long tokens = static_cast<long long>(p.sequences.batch) * p.sequences.bound;
  for (long long index = thread_in_grid() / 32; index < tokens; index += threads_in_grid() / 32) {
    const int batch = index / p.sequences.bound, token = index % p.sequences.bound;
    const Sequence sequence = find_sequence(p.sequences, batch);
    if (token >= sequence.length) continue;
    for (int i = threadIdx.x % 32; i < p.heads * p.head_size; i += 32) {
      const int head = i / p.head_size, channel = i % p.head_size;
      *element<Elem>(p.dst, sequence.start + token, head, channel) = *element<Elem>(p.src, batch, token, head, channel);
    }
  }
}
