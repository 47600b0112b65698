// One pass of attention's gradients on mma.sync, for sm_80 and later. A block takes BLOCK_ROWS rows of one head.
// Constants: those of score_gradient.cuh and mma_tiles.cuh, BLOCK_COLUMNS, STAGES, SHARED_BYTES.
#include "mma_operands.cuh"

using namespace ok;

struct Params {
  GradientProblem problem;
};

struct Shared {
  Operands<BLOCK_ROWS, !KEY_ROWS> rows;
  Operands<BLOCK_COLUMNS, KEY_ROWS> columns[STAGES];
  SlicedProduct<BLOCK_COLUMNS> scores, dweights;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <class Rows, class Columns> __forceinline__ const auto& terms_among(const Rows& rows, const Columns& columns) {
  if constexpr (KEY_ROWS) {
    return columns.terms;
  } else {
    return rows.terms;
  }
}

template <class Sums, class Gradient, class Block>
__forceinline__ void add_block(Sums& sums, Gradient& gradient, Shared& shared, int stage, Block block) {
  const auto& rows = shared.rows;
  const auto& columns = shared.columns[stage];
  float scores[BLOCK_COLUMNS / 2] = {};
  LeftOperand<Elem, BLOCK_COLUMNS> weights;
  shared.scores.find<KEY_ROWS>(scores, rows.for_scores, columns.for_scores);
  const bool meets_large = gradient.meets_large(terms_among(rows, columns));
  sums.has_totals |= meets_large;
  gradient.weigh(scores, weights, terms_among(rows, columns), block, gradient.load(block), meets_large);
  if constexpr (FOR_VALUES) add_product_nn(sums.dv, weights, columns.for_dweights);
  if constexpr (FOR_SCORES) {
    float dweights[BLOCK_COLUMNS / 2] = {};
    shared.dweights.find<KEY_ROWS>(dweights, rows.for_dweights, columns.for_dweights);
    gradient.differentiate(scores, dweights, terms_among(rows, columns));
    add_product_nn(sums.from_scores, scores, columns.for_scores);
  }
}

template <bool CAREFUL> __forceinline__ void compute_tile(Shared& shared, const Params& p) {
  const AttnProblem& forward = p.problem.forward;
  const Sequences &all_rows = KEY_ROWS ? forward.keys : forward.queries, &all_columns = KEY_ROWS ? forward.queries : forward.keys;
  const int column_heads = KEY_ROWS ? forward.group_size : 1;

  // Under a causal mask the first keys and the last queries take longest, so they start first.
  const TilePlace place = find_tile<BLOCK_ROWS>(all_rows, forward.heads / column_heads, KEY_ROWS ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const int batch = place.batch, first_row = place.first_row + warp_first_row();
  if (batch < 0) return;
  const Sequence rows = find_sequence(all_rows, batch), columns = find_sequence(all_columns, batch);
  if (place.first_row >= rows_to_write(all_rows, rows.length)) return;
  const ScorePolicy policy = pass_policy(forward.rules, batch, place.head * column_heads, rows.length, columns.length);
  const KeyRange seen = columns_seen_by(policy, place.first_row, place.first_row + BLOCK_ROWS - 1);
  using Blocks = VisitedBlocks<BLOCK_COLUMNS, DROPOUT_BLOCK>;

  shared.rows.load<CAREFUL>(p.problem, batch, place.head, rows, place.first_row);
  RowGradients<slice_of(HEAD_SIZE) / 2, slice_of(VALUE_SIZE) / 2> sums;
  for (int head = place.head * column_heads; head < (place.head + 1) * column_heads; ++head) {
    ScoreGradient<KEY_ROWS ? BLOCK_COLUMNS : BLOCK_ROWS, CAREFUL> gradient(forward, batch, head, first_row, rows.length, columns.length);
    const Blocks blocks = find_blocks<Blocks>(forward.rules, all_rows, batch, head, rows, place.first_row, seen);
    const auto load = [&](int stage, int at) {
      if (at >= blocks.end) return;
      const int column_head = KEY_ROWS ? head : head / forward.group_size;
      shared.columns[stage].load<CAREFUL>(p.problem, batch, column_head, columns, blocks.at(at, forward.rules).first_key);
    };
    __syncthreads();
    load(0, blocks.first);
    for (int at = blocks.first, stage = 0; at < blocks.end; at = blocks.next(at), stage = (stage + 1) % STAGES) {
      wait_for_copies();
      __syncthreads();
      if (STAGES == 2) load(1 - stage, blocks.next(at));
      add_block(sums, gradient, shared, stage, blocks.at(at, forward.rules));
      if (STAGES == 1) {
        __syncthreads();
        load(0, blocks.next(at));
      }
    }
    sums.totals[0] = gradient.total(0), sums.totals[1] = gradient.total(1);
  }
  wait_for_copies();

  sums.finish(p.problem, batch, place.head, first_row, rows.start, rows.length);
  if (!KEY_ROWS && !p.problem.dq.data) return;
  if constexpr (FOR_SCORES) store_rows<Elem, HEAD_SIZE>(KEY_ROWS ? p.problem.dk : p.problem.dq, sums.from_scores, place, all_rows, rows);
  if constexpr (FOR_VALUES) store_rows<Elem, VALUE_SIZE>(p.problem.dv, sums.dv, place, all_rows, rows);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 256 / BLOCK_THREADS) attention_backward_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  if (is_pass_needless(p.problem)) return;
  with_needed_care(p.problem, [&](auto care) { compute_tile<decltype(care)::IS_SET>(shared_memory[0], p); });
}
