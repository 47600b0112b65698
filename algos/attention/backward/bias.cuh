// The gradient of a bias, on mma.sync. A block owns a tile of it, and visits every tile of scores that reads that one.
// When tiles are few, `splits` blocks share the visits, and a second kernel adds up their sums.
// Constants: those of score_gradient.cuh and mma_tiles.cuh, BLOCK_COLUMNS, SHARED_BYTES.
#include "mma_operands.cuh"

using namespace ok;

struct Params {
  GradientProblem problem;
  TensorRef dbias;
  int sizes[4];   // of dbias: batch, heads, queries, keys
  int tiles[4];   // of dbias, along those axes
  int visits[4];  // the tiles of scores along each axis on which the bias is broadcast, and 1 along the others
  int splits;
  float* partial_sums;  // [splits, elements of dbias]
};

union Shared {
  struct {
    Operands<BLOCK_ROWS, true> queries;
    Operands<BLOCK_COLUMNS, false> keys;
    SlicedProduct<BLOCK_COLUMNS> scores, dweights;
  } loaded;
  float sums[BLOCK_ROWS][BLOCK_COLUMNS + 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && WARP_STRIPS == 1);

__forceinline__ long long product(const int (&counts)[4]) {
  return static_cast<long long>(counts[0]) * counts[1] * counts[2] * counts[3];
}

struct Position {
  int at[4];

  __forceinline__ Position(long long index, const int (&counts)[4]) {
#pragma unroll
    for (int axis = 3; axis >= 0; --axis) at[axis] = index % counts[axis], index /= counts[axis];
  }
};

__forceinline__ void add_scores(float (&sums)[BLOCK_COLUMNS / 2], Shared& shared, const GradientProblem& problem,
                                int batch, int head, int first_query, int first_key) {
  const AttnProblem& forward = problem.forward;
  const Sequence queries = find_sequence(forward.queries, batch), keys = find_sequence(forward.keys, batch);
#pragma unroll
  for (float& sum : sums) sum = queries.valid && keys.valid ? sum : not_a_number();
  const ScorePolicy policy(forward.rules, batch, head, queries.length, keys.length);
  const KeyRange seen = policy.keys_seen_by(first_query, first_query + BLOCK_ROWS - 1);
  if (first_key >= seen.end || first_key + BLOCK_COLUMNS <= seen.begin) return;
  auto& [rows, columns, sliced_scores, sliced_dweights] = shared.loaded;
  rows.load<true>({problem, batch, head, queries}, first_query);
  columns.load<true>({problem, batch, head / forward.group_size, keys}, first_key);
  wait_for_copies();
  __syncthreads();

  ScoreGradient<BLOCK_ROWS, true> gradient(forward, batch, head, first_query + warp_first_row(), queries.length,
                                           keys.length);
  Sums<BLOCK_COLUMNS> scores = {}, dweights = {};
  unsigned unused[BLOCK_COLUMNS / 4];
  sliced_scores.find(scores, rows.for_scores, columns.for_scores);
  sliced_dweights.find(dweights, rows.for_dweights, columns.for_dweights);
  gradient.weigh(scores[0], unused, rows.terms, {first_key}, false);
  gradient.differentiate(scores[0], dweights[0], rows.terms);
#pragma unroll
  for (int e = 0; e < BLOCK_COLUMNS / 2; ++e) sums[e] += scores[0][e];
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) attention_dbias(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const Position tile(blockIdx.x, p.tiles);
  float sums[BLOCK_COLUMNS / 2] = {};
  for (long long index = blockIdx.y; index < product(p.visits); index += p.splits) {
    const Position visit(index, p.visits);
    const auto along = [&](int axis) { return tile.at[axis] + visit.at[axis]; };
    add_scores(sums, shared, p.problem, along(0), along(1), along(2) * BLOCK_ROWS, along(3) * BLOCK_COLUMNS);
  }
  const ScoreRules& rules = p.problem.forward.rules;
#pragma unroll
  for (int e = 0; e < BLOCK_COLUMNS / 2 && !own_slice(); ++e) {
    shared.sums[warp_first_row() + own_row(row_of(e))][own_first_column() + column_of(e)] =
        sums[e] * ScorePolicy::shared_slope<BY_BIAS>(rules);
  }
  __syncthreads();

  // Where the bias has one row or one column, that one gets the sum of the tile's.
  const int summed_rows = p.sizes[2] == 1 ? BLOCK_ROWS : 1, summed_columns = p.sizes[3] == 1 ? BLOCK_COLUMNS : 1;
  for (int i = threadIdx.x; i < BLOCK_ROWS * BLOCK_COLUMNS; i += blockDim.x) {
    const int row = i / BLOCK_COLUMNS, column = i % BLOCK_COLUMNS;
    const int query = tile.at[2] * BLOCK_ROWS + row, key = tile.at[3] * BLOCK_COLUMNS + column;
    if (query >= p.sizes[2] || key >= p.sizes[3]) continue;
    float sum = 0.f;
    for (int r = 0; r < summed_rows; ++r) {
      for (int c = 0; c < summed_columns; ++c) sum += shared.sums[row + r][column + c];
    }
    if (p.splits == 1) {
      *element<BiasElem>(p.dbias, tile.at[0], tile.at[1], query, key) = from_float<BiasElem>(sum);
    } else {
      const int plane = (blockIdx.y * p.sizes[0] + tile.at[0]) * p.sizes[1] + tile.at[1];
      p.partial_sums[(plane * p.sizes[2] + query) * p.sizes[3] + key] = sum;
    }
  }
}

extern "C" __global__ void attention_join_dbias(const __grid_constant__ Params p) {
  const long long count = product(p.sizes);
  for (long long index = thread_in_grid(); index < count; index += threads_in_grid()) {
    float sum = 0.f;
    for (int split = 0; split < p.splits; ++split) sum += p.partial_sums[split * count + index];
    const Position place(index, p.sizes);
    *element<BiasElem>(p.dbias, place.at[0], place.at[1], place.at[2], place.at[3]) = from_float<BiasElem>(sum);
  }
}
