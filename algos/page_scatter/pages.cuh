// Sums a dense batch into a pool of pages. A block takes a page and searches the table for it, so that a page which
// sequences share needs no atomic addition. Constants: SourceElem, Elem.
#include <oprkit/numeric.cuh>
#include <oprkit/sequences.cuh>

using namespace ok;

struct Params {
  TensorRef src;
  TensorRef dst;
  Sequences sequences;
  PageTable page_table;
  int heads;
  int head_size;
  StreamState state;
};

struct Use {
  int batch;
  int first_token;
  int tokens;  // 0 if the entry is unused or names another page
};

__forceinline__ Use find_use(const Params& p, long long entry) {
  const int size = p.page_table.page_size, slots = p.sequences.rows / size;
  const int batch = entry / slots, first_token = entry % slots * size;
  const int tokens = find_sequence(p.sequences, batch).length - first_token;
  const bool is_own = tokens > 0 && find_paged_token(p.page_table, batch, first_token, p.state).outer == blockIdx.x;
  return {batch, first_token, is_own ? tokens : 0};
}

extern "C" __global__ void page_scatter_pages(const __grid_constant__ Params p) {
  report_bad_lengths(p.sequences, p.state, thread_in_grid(), threads_in_grid());
  const long long entries = static_cast<long long>(p.sequences.batch) * (p.sequences.rows / p.page_table.page_size);
  __shared__ long long first_entry, last_entry;
  if (threadIdx.x == 0) first_entry = entries, last_entry = -1;
  __syncthreads();
  for (long long entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    if (find_use(p, entry).tokens) atomicMin(&first_entry, entry), atomicMax(&last_entry, entry);
  }
  __syncthreads();

  const long long token_size = static_cast<long long>(p.heads) * p.head_size;
  for (long long i = threadIdx.x; i < p.page_table.page_size * token_size; i += blockDim.x) {
    const int row = i / token_size, head = i % token_size / p.head_size, channel = i % p.head_size;
    float sum = 0.f;
    for (long long entry = first_entry; entry <= last_entry; ++entry) {
      const Use use = find_use(p, entry);
      if (row < use.tokens) sum += to_float(*element<SourceElem>(p.src, use.batch, use.first_token + row, head, channel));
    }
    *element<Elem>(p.dst, blockIdx.x, row, head, channel) = from_float<Elem>(sum);
  }
}
