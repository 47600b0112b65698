// What surrounds a cuDNN attention graph on ragged input: lengths in its format, and the rows it leaves undefined.
#include "problem.cuh"

using namespace ok;

struct Params {
  AttnProblem problem;
  int* lengths[2];        // of queries and keys, [batch]
  long long* offsets[5];  // into q, k, v, out and lse, in elements, [batch + 1]
  StreamState state;
};

// cuDNN trusts its lengths, so it gets only checked ones.
extern "C" __global__ void cudnn_prepare_lengths(const __grid_constant__ Params p) {
  const AttnProblem& problem = p.problem;
  const int batch = problem.queries.batch;
  for (long long b = thread_in_grid(); b <= batch; b += threads_in_grid()) {
    Sequence queries = find_sequence(problem.queries, min(int(b), batch - 1));
    Sequence keys = find_sequence(problem.keys, min(int(b), batch - 1));
    if (b < batch) {
      p.lengths[0][b] = queries.length;
      p.lengths[1][b] = keys.length;
    } else {
      queries.start += queries.length;
      keys.start += keys.length;
    }
    const long long offsets[] = {queries.start * problem.q.stride[1], keys.start * problem.k.stride[1],
                                 keys.start * problem.v.stride[1], queries.start * problem.out.stride[1],
                                 queries.start * problem.lse.stride[2]};
    for (int tensor = 0; tensor < 5; ++tensor) p.offsets[tensor][b] = offsets[tensor];
  }
}

// Padding, and queries that see no key, get zeros and an lse of -inf. A block takes a sequence.
extern "C" __global__ void cudnn_clear_rows(const __grid_constant__ Params p) {
  const AttnProblem& problem = p.problem;
  tend_to_batch(problem, p.state, thread_in_grid(), threads_in_grid());
  const int batch = blockIdx.x;
  const Sequence queries = find_sequence(problem.queries, batch), keys = find_sequence(problem.keys, batch);
  for (int query = threadIdx.x; query < rows_to_write(problem, queries.length); query += blockDim.x) {
    if (band(problem.rules, query, query, queries.length, keys.length).end == 0) {
      clear_row(problem, batch, queries.start + query);
    }
  }
}
