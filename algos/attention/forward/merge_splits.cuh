// Merges the records of key_splits.cuh into the output, a block a record. The blocks of a tile's parts share out its
// quads of channels. Where the parts are many, several crews of a block each merge a run of them first.
#include <oprkit/early_start.cuh>
#include "../shared/key_splits.cuh"
#include "../shared/partials.cuh"
#include "problem.cuh"

using namespace ok;

constexpr int MOST_THREADS = 1024, PARTS_A_CREW = 4;

struct Params {
  AttnProblem problem;
  Packing packing;
  KeySplits splits;
};

struct alignas(4 * sizeof(Elem)) Quad {
  Elem at[4];
};

__forceinline__ void write_quad(const AttnProblem& problem, const TileRows& tile, const StripRow& row, int quad,
                                const Partial<>& whole) {
  const float4& context = whole.context[0];
  const Normalizer result = normalize(whole.softmax.x, whole.softmax.y, sink_logit(problem.rules.sinks, row.head));
  const float factor = result.factor * problem.value_scale;
  const int token = tile.query_start + row.query;
  const auto scaled = [&](float sum) { return from_float<Elem>(sum * factor); };
  reinterpret_cast<Quad*>(element<Elem>(problem.out, tile.batch, token, row.head))[quad] = {
      {scaled(context.x), scaled(context.y), scaled(context.z), scaled(context.w)}};
  if (problem.lse.data && quad == 0) *element<float>(problem.lse, tile.batch, row.head, token) = result.lse;
}

// It needs at least 256 threads, and a power of two.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) attention_merge_splits(const __grid_constant__ Params p) {
  __shared__ Partial<> by_thread[MOST_THREADS];
  const KeySplits& splits = p.splits;
  wait_for_previous_kernel();
  const RecordHeader header = splits.headers[blockIdx.x];
  if ((blockIdx.x >= *splits.records_used) | (header.count < 2)) return;
  const TileRows& tile = header.rows;
  const int first_record = blockIdx.x - header.index, crews = ceil_div(header.count, PARTS_A_CREW);
  const bool sees_spoiled = threadIdx.x < header.count && splits.headers[first_record + threadIdx.x].is_spoiled;
  const int crew_size = blockDim.x >> 32 - __clz(crews - 1), crew = threadIdx.x >> 31 - __clz(crew_size);
  const int quads = STRIP_ROWS * (tile.end_strip - tile.first_strip) * QUADS;
  const int share = round_up(ceil_div(quads, header.count), 8), end = min(share * (header.index + 1), quads);
#pragma unroll 1
  for (int first = share * header.index; first < end; first += crew_size) {
    const int index = first + (threadIdx.x & crew_size - 1), row = index / QUADS, quad = index % QUADS;
    const StripRow place = tile.strip(p.packing, row / STRIP_ROWS)[row % STRIP_ROWS];
    const bool is_real = index < end && place.query < rows_to_write(p.problem.queries, tile.queries);
    const int parts = is_real ? min(header.count - crew * PARTS_A_CREW, PARTS_A_CREW) : 0;
    Partial<> whole = merge_partials<PARTS_A_CREW>(parts, [&](int part) {
      const int at = find_record_row(splits, first_record + crew * PARTS_A_CREW + part, row);
      return Partial<>{{reinterpret_cast<const float4*>(splits.contexts)[at * QUADS + quad]}, splits.softmaxes[at]};
    });
    if (crews > 1) by_thread[threadIdx.x] = whole;
    const bool spoils = __syncthreads_or(sees_spoiled);
    if (is_real && crew == 0) {
      if (crews > 1) {
        whole = merge_partials<4>(crews, [&](int other) { return by_thread[other * crew_size + threadIdx.x]; });
      }
      if (spoils) whole.softmax.y = not_a_number();
      write_quad(p.problem, tile, place, quad, whole);
    }
    __syncthreads();
  }
}
