// Ragged sequences to a dense, zero-padded batch, a warp a token. Constants: SourceElem, Elem.
#include <oprkit/numeric.cuh>
#include "../shared/cache_scales.cuh"

using namespace ok;

struct Params {
  TensorRef src;
  TensorRef dst;
  Sequences sequences;
  PageTable page_table;
  int length;  // of dst, as are the next two
  int heads;
  int head_size;
  int repeat_heads;
  float scale;
  TensorRef scales;  // null for none, as is the next
  TensorRef starts;
  StreamState state;
};

extern "C" __global__ void sequence_gather_rows(const __grid_constant__ Params p) {
  report_bad_lengths(p.sequences, p.state, thread_in_grid(), threads_in_grid());
  const long long tokens = static_cast<long long>(p.sequences.batch) * p.length;
  for (long long index = thread_in_grid() / 32; index < tokens; index += threads_in_grid() / 32) {
    const int batch = index / p.length, token = index % p.length;
    const Sequence sequence = find_sequence(p.sequences, batch);
    const int start = p.starts.data ? *element<int>(p.starts, batch) : 0;
    TokenPlace place{batch, sequence.start + token, token >= start && token < sequence.length};
    const float filler = place.valid || !sequence.valid ? not_a_number() : 0.f;  // for a bad page or length, or padding
    if (place.valid && p.page_table.entries.data) place = find_paged_token(p.page_table, batch, token, p.state);
    for (int i = threadIdx.x % 32; i < p.heads * p.head_size; i += 32) {
      const int head = i / p.head_size, channel = i % p.head_size;
      float value = filler;
      if (place.valid) {
        value = to_float(*element<SourceElem>(p.src, place.outer, place.row, head / p.repeat_heads, channel));
        value = value * read_scale(p.scales, place.outer, place.row, head / p.repeat_heads, batch, p.state) * p.scale;
      }
      *element<Elem>(p.dst, batch, token, head, channel) = from_float<Elem>(value);
    }
  }
}
