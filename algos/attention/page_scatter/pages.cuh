// Sums a dense batch into a pool of pages. A warp takes part of a page and searches the table for that page, so that
// one which sequences share needs no atomic addition.
// Constants: SourceElem, Elem, WARP_ELEMENTS.
#include <oprkit/numeric.cuh>
#include "../shared/sequences.cuh"

using namespace ok;

constexpr int MOST_USES = 512;

struct Params {
  TensorRef src;
  TensorRef dst;
  Sequences sequences;
  PageTable page_table;
  int heads;
  int head_size;
  int parts;         // of a page
  TensorRef starts;  // null for none
  StreamState state;
};

struct Use {
  int batch;
  int first_token;
  int first_row;  // of the page's rows, those from here to before `end_row` are the sequence's
  int end_row;
};

__forceinline__ void add_uses(const Params& p, const Use* uses, int count, bool is_first) {
  const long long token_size = static_cast<long long>(p.heads) * p.head_size;
  const long long first = static_cast<long long>(blockIdx.x % p.parts) * WARP_ELEMENTS;
  const long long end = min(first + WARP_ELEMENTS, p.page_table.page_size * token_size);
  __syncwarp();
  for (long long i = first + threadIdx.x; i < end; i += 32) {
    const int row = i / token_size, head = i % token_size / p.head_size, channel = i % p.head_size;
    Elem& target = *element<Elem>(p.dst, blockIdx.x / p.parts, row, head, channel);
    float sum = is_first ? 0.f : to_float(target);
    for (const Use* use = uses; use < uses + count; ++use) {
      if (row < use->first_row || row >= use->end_row) continue;
      sum += to_float(*element<SourceElem>(p.src, use->batch, use->first_token + row, head, channel));
    }
    target = from_float<Elem>(sum);
  }
  __syncwarp();
}

// A page with more than MOST_USES is rounded once for each time that the list fills.
extern "C" __global__ void page_scatter_pages(const __grid_constant__ Params p) {
  report_bad_lengths(p.sequences, p.state, thread_in_grid(), threads_in_grid());
  __shared__ Use uses[MOST_USES + 32];
  const int page = blockIdx.x / p.parts, size = p.page_table.page_size;
  int count = 0;
  bool is_first = true;
  for (int batch = 0; batch < p.sequences.batch; ++batch) {
    const int length = find_sequence(p.sequences, batch).length;
    const int start = p.starts.data ? max(*element<int>(p.starts, batch), 0) : 0;
    const int slots = start < length ? ceil_div(length, size) : 0;
    for (int first_slot = start / size; first_slot < slots; first_slot += 32) {
      const int slot = first_slot + threadIdx.x;
      const bool is_own = slot < slots && find_paged_token(p.page_table, batch, slot * size, p.state).outer == page;
      const unsigned owners = __ballot_sync(WHOLE_WARP, is_own);
      const int first = slot * size;
      if (is_own) {
        uses[count + __popc(owners & (1u << threadIdx.x) - 1)] = {batch, first, start - first, length - first};
      }
      count += __popc(owners);
      if (count > MOST_USES) add_uses(p, uses, count, is_first), count = 0, is_first = false;
    }
  }
  add_uses(p, uses, count, is_first);
}
