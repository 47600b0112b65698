// The gradients of a score function's tables, on mma.sync. A block takes BLOCK_ROWS queries of one head, past the keys
// that they see.
// Constants: those of score_gradient.cuh and mma_tiles.cuh, BLOCK_COLUMNS, SHARED_BYTES.
#include "../shared/exact_sums.cuh"
#include "mma_operands.cuh"

using namespace ok;

struct Params {
  GradientProblem problem;
  ExactSums sums;
};

struct Shared {
  Operands<BLOCK_ROWS, true> queries;
  Operands<BLOCK_COLUMNS, false> keys;
  SlicedProduct<BLOCK_COLUMNS> scores, dweights;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && WARP_STRIPS == 1);

constexpr int OWN_SCORES = BLOCK_COLUMNS / 2;

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 256 / BLOCK_THREADS)
    attention_dtables(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  auto& [rows, columns, sliced_scores, sliced_dweights] = shared_memory[0];
  const AttnProblem& forward = p.problem.forward;
  // Under a causal mask the last queries take longest, so they start first.
  const TilePlace place = find_tile<BLOCK_ROWS>(forward.queries, forward.heads, gridDim.x - 1 - blockIdx.x);
  const int batch = place.batch, head = place.head, first_row = place.first_row + warp_first_row();
  if (batch < 0) return;
  const Sequence queries = find_sequence(forward.queries, batch), keys = find_sequence(forward.keys, batch);
  TableGradients tables(p.sums, forward.rules.score_inputs);
  if (!queries.valid || !keys.valid) return tables.spoil();
  const ScorePolicy policy(forward.rules, batch, head, queries.length, keys.length);
  const KeyRange seen = policy.keys_seen_by(place.first_row, place.first_row + BLOCK_ROWS - 1);
  if (seen.begin >= seen.end) return;

  rows.load<true>({p.problem, batch, head, queries}, place.first_row);
  ScoreGradient<BLOCK_ROWS, true> gradient(forward, batch, head, first_row, queries.length, keys.length);
  using Blocks = VisitedBlocks<BLOCK_COLUMNS>;
  const Blocks blocks =
      find_blocks<Blocks>(forward.rules, forward.queries, batch, head, queries, place.first_row, seen);
  for (int at = blocks.first; at < blocks.end; at = blocks.next(at)) {
    const auto block = blocks.at(at, forward.rules);
    const int first_key = block.first_key;
    if (first_key >= seen.end || first_key + BLOCK_COLUMNS <= seen.begin) continue;
    columns.load<true>({p.problem, batch, head / forward.group_size, keys}, first_key);
    wait_for_copies();
    __syncthreads();
    Sums<BLOCK_COLUMNS> products = {}, dweights = {};
    sliced_scores.find(products, rows.for_scores, columns.for_scores);
    sliced_dweights.find(dweights, rows.for_dweights, columns.for_dweights);
    __syncthreads();
    if (own_slice()) continue;

    float scores[OWN_SCORES], (&dlogits)[OWN_SCORES] = products[0];
#pragma unroll
    for (int e = 0; e < OWN_SCORES; ++e) scores[e] = dlogits[e];
    unsigned unused[OWN_SCORES / 2];
    gradient.scores_before_mod(scores, block);
    gradient.weigh(dlogits, unused, rows.terms, block, gradient.load(block), false);
    gradient.differentiate(dlogits, dweights[0], rows.terms);

    // A row at a time, for longer runs.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int e = 0; e < OWN_SCORES; ++e) {
        const int query = first_row + own_row(row), key = first_key + own_first_column() + column_of(e);
        if (row_of(e) == row && query < queries.length && key < keys.length) {
          tables.add(dlogits[e], scores[e], batch, head, query, key);
        }
      }
    }
  }
  wait_for_copies();
  tables.finish();
}
