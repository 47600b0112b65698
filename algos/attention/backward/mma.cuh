// One pass of attention's gradients on mma.sync, for sm_80 and later. A block takes BLOCK_ROWS rows of one head, or one part of them.
// Constants: those of score_gradient.cuh and mma_tiles.cuh, BLOCK_COLUMNS, STAGES, RESIDENT, SHARED_BYTES.
#include "../shared/tile_scheduler.cuh"
#include "key_parts.cuh"
#include "mma_operands.cuh"

using namespace ok;

struct Params {
  GradientProblem problem;
  KeyParts parts;
  int heads_a_part;  // the query heads that a part of a tile of keys meets
  int runs;          // into which it cuts their queries
  Schedule schedule;
};

struct Shared {
  Operands<BLOCK_ROWS, !KEY_ROWS> rows;
  Operands<BLOCK_COLUMNS, KEY_ROWS> columns[STAGES];
  SlicedProduct<BLOCK_COLUMNS> scores, dweights;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && BLOCK_ROWS <= BLOCK_THREADS);

using Blocks = VisitedBlocks<BLOCK_COLUMNS, DROPOUT_BLOCK>;

struct Tile {
  int batch;
  int head;
  int part;
  int first_query_head;
  int first_row;
  Sequence rows;
  Sequence columns;
};

struct Gradients {
  Sums<FOR_SCORES ? slice_of(HEAD_SIZE) : 4> from_scores = {};
  Sums<FOR_VALUES ? slice_of(VALUE_SIZE) : 4> dv = {};
  float totals[WARP_STRIPS][2] = {};
  bool has_totals = RENORMALIZE;
};

__forceinline__ const Sequences& row_side(const AttnProblem& forward) { return KEY_ROWS ? forward.keys : forward.queries; }

template <class Rows, class Columns> __forceinline__ const auto& terms_among(const Rows& rows, const Columns& columns) {
  if constexpr (KEY_ROWS) {
    return columns.terms;
  } else {
    return rows.terms;
  }
}

template <class Gradient, class Rows, class Columns, class Block>
__forceinline__ void add_block(Gradients& sums, ByStrip<Gradient>& gradients, Shared& shared, const Rows& rows, const Columns& columns, Block block) {
  const auto& terms = terms_among(rows, columns);
  Sums<BLOCK_COLUMNS> scores = {}, dweights = {};
  LeftOperand<Elem, BLOCK_COLUMNS> weights;
  shared.scores.find<KEY_ROWS>(scores, rows.for_scores, columns.for_scores);
  for_each_strip([&](int strip) {
    const bool meets_large = gradients[strip].meets_large(terms);
    sums.has_totals |= meets_large;
    gradients[strip].weigh(scores[strip], weights[strip], terms, block, gradients[strip].load(block), meets_large);
  });
  if constexpr (FOR_VALUES) add_product_nn(sums.dv, weights, columns.for_dweights);
  if constexpr (FOR_SCORES) {
    shared.dweights.find<KEY_ROWS>(dweights, rows.for_dweights, columns.for_dweights);
    for_each_strip([&](int strip) { gradients[strip].differentiate(scores[strip], dweights[strip], terms); });
    add_product_nn(sums.from_scores, scores, columns.for_scores);
  }
}

// What the tile's rows get from the columns of one query head.
template <bool CAREFUL> __forceinline__ void add_head(Gradients& sums, Shared& shared, const Params& p, const Tile& tile, int head) {
  const AttnProblem& forward = p.problem.forward;
  const int own_first = tile.first_row + warp_first_row(), column_head = KEY_ROWS ? head : head / forward.group_size;
  const ScorePolicy policy = pass_policy(forward.rules, tile.batch, head, tile.rows.length, tile.columns.length);
  const KeyRange seen = columns_seen_by(policy, tile.first_row, tile.first_row + BLOCK_ROWS - 1);
  const KeyRange own = columns_seen_by(policy, own_first, own_first + WARP_ROWS - 1);
  const Blocks all = find_blocks<Blocks>(forward.rules, row_side(forward), tile.batch, head, tile.rows, tile.first_row, seen);
  const Blocks blocks = (KEY_ROWS ? all.run(tile.part % p.runs, p.runs) : all).as_uniform();
  if (blocks.is_empty()) return;
  const auto start_loading = [&](int stage, int at) {
    return shared.columns[stage].start_loading<CAREFUL>(p.problem, tile.batch, column_head, tile.columns, blocks.at(at, forward.rules).first_key);
  };
  __syncthreads();
  shared.columns[0].set_terms<CAREFUL>(forward.rules, start_loading(0, blocks.first));
  using Gradient = ScoreGradient<KEY_ROWS ? BLOCK_COLUMNS : BLOCK_ROWS, CAREFUL>;
  ByStrip<Gradient> gradients([&](int strip) {
    return Gradient(forward, tile.batch, head, own_first + 16 * strip, tile.rows.length, tile.columns.length);
  });
#pragma unroll 1
  for (int at = blocks.first, stage = 0; at < blocks.end; at = blocks.next(at), stage ^= STAGES - 1) {
    const auto block = blocks.at(at, forward.rules);
    const bool has_next = blocks.next(at) < blocks.end;
    QueryRow next_row;
    wait_for_copies();
    __syncthreads();
    if (STAGES == 2 && has_next) next_row = start_loading(stage ^ 1, blocks.next(at));
    if (block.first_key < own.end && block.first_key + BLOCK_COLUMNS > own.begin) {
      add_block(sums, gradients, shared, shared.rows, shared.columns[stage], block);
    }
    if (!has_next) break;
    if (STAGES == 1) __syncthreads(), next_row = start_loading(0, blocks.next(at));
    shared.columns[stage ^ STAGES - 1].set_terms<CAREFUL>(forward.rules, next_row);
  }
  for_each_strip([&](int strip) { sums.totals[strip][0] = gradients[strip].total(0), sums.totals[strip][1] = gradients[strip].total(1); });
}

template <bool OF_VALUES, int N>
__forceinline__ void store_strip(const Params& p, const Tile& tile, int first_row, const TensorRef& gradient, const float (&sums)[N]) {
  constexpr int WIDTH = OF_VALUES ? VALUE_SIZE : HEAD_SIZE;
  const Sequences& all = row_side(p.problem.forward);
  if (KEY_ROWS && p.parts.count > 1) {
    const KeyPart part{p.parts, all, tile.batch, tile.head, tile.part, tile.rows.start, tile.rows.length};
    return part.store<OF_VALUES>(sums, first_row, own_slice() * slice_of(WIDTH) / 16);
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = first_row + own_row(row);
    const bool exists = gradient.data && token < rows_to_write(all, tile.rows.length);
    store_slice<WIDTH>(element<Elem>(gradient, tile.batch, tile.rows.start + token, tile.head), sums, row, exists);
  }
}

__forceinline__ void finish_strip(const Params& p, const Tile& tile, const Gradients& sums, int strip) {
  const int first_row = tile.first_row + warp_first_row() + 16 * strip;
  RowGradients<slice_of(HEAD_SIZE) / 2, slice_of(VALUE_SIZE) / 2> own;
  memcpy(own.from_scores, sums.from_scores[strip], sizeof(own.from_scores));
  memcpy(own.dv, sums.dv[strip], sizeof(own.dv));
  own.totals[0] = sums.totals[strip][0], own.totals[1] = sums.totals[strip][1], own.has_totals = sums.has_totals;
  own.finish(p.problem, tile.batch, tile.head, first_row, tile.rows.start, tile.rows.length);
  if constexpr (FOR_SCORES) store_strip<false>(p, tile, first_row, KEY_ROWS ? p.problem.dk : p.problem.dq, own.from_scores);
  if constexpr (FOR_VALUES) store_strip<true>(p, tile, first_row, p.problem.dv, own.dv);
}

// It starts afresh at each turn, since a scheduler would take registers from the main loop.
__forceinline__ Tile pick_tile(const Params& p, int turn) {
  const AttnProblem& forward = p.problem.forward;
  const int parts = KEY_ROWS ? p.parts.count : 1, heads = KEY_ROWS ? forward.heads / forward.group_size * parts : forward.heads;
  TileScheduler<BLOCK_ROWS, !KEY_ROWS> scheduler;
  TilePlace place;
#pragma unroll 1
  do place = scheduler.next(row_side(forward), heads, {p.schedule.heads_a_section, p.schedule.last_heads, false}, nullptr);
  while (turn-- && place.batch >= 0);
  if (place.batch < 0) return {-1};
  const auto found = [&](const Sequences& all) {
    const Sequence sequence = find_sequence(all, place.batch);
    return Sequence{uniform(sequence.start), uniform(sequence.length), true};
  };
  const int index = uniform(place.head), first_query_head = KEY_ROWS ? index / p.runs * p.heads_a_part : index;
  Tile tile{uniform(place.batch), index / parts, index % parts, first_query_head, uniform(place.first_row), found(row_side(forward)),
            found(KEY_ROWS ? forward.queries : forward.keys)};
  if constexpr (HAS_BLOCK_MASK && BLOCK_ROWS == MASK_SIDE) {
    const int first = first_tile(forward.rules.lists, row_side(forward), tile.batch, first_query_head, tile.rows.start);
    tile.first_row = reordered(forward.rules.lists, first, tile.first_row, tile.rows.length);
  }
  return tile;
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT) attention_backward_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (is_pass_needless(p.problem)) return;
  // There is a block for every tile, unless bad offsets make sequences overlap.
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const Tile tile = pick_tile(p, turn);
    if (tile.batch < 0) return;
    Gradients sums;
    with_needed_care(p.problem, [&](auto care) {
      constexpr bool CAREFUL = decltype(care)::IS_SET;
      shared.rows.load<CAREFUL>(p.problem, tile.batch, tile.head, tile.rows, tile.first_row);
#pragma unroll 1
      for (int head = 0; head < (KEY_ROWS ? p.heads_a_part : 1); ++head) add_head<CAREFUL>(sums, shared, p, tile, tile.first_query_head + head);
    });
    wait_for_copies();
    for_each_strip([&](int strip) { finish_strip(p, tile, sums, strip); });
    if (!row_side(p.problem.forward).packed) return;
    __syncthreads();
  }
}
