// One pass of attention's gradients on mma.sync, for sm_80 and later. A block takes BLOCK_ROWS rows of one head, or one
// part of them. With two ROLES, one warp finds the weights and sums dv, and hands them to another, which loads and sums
// dk. Each then has registers for twice the rows, and reads half as much of shared memory.
// Constants: those of score_gradient.cuh and mma_tiles.cuh, BLOCK_COLUMNS, STAGES, SHARED_BYTES.
#include <oprkit/pipeline.cuh>
#include "../shared/dense_order.cuh"
#include "../shared/tile_scheduler.cuh"
#include "key_parts.cuh"
#include "mma_operands.cuh"
#include "pass_tile.cuh"

using namespace ok;

struct Params {
  GradientProblem problem;
  KeyParts parts;
  Divisor group_size;
  Divisor part_count;
  int heads_a_part;  // the query heads that a part of a tile of keys meets
  Divisor runs;      // into which it cuts their queries
  DenseOrder order;
  Schedule schedule;  // where that does not apply
};

using Columns = Operands<BLOCK_COLUMNS, KEY_ROWS>;

enum Role { DOES_ALL, WEIGHS, DIFFERENTIATES };
constexpr Role FIRST_ROLE = ROLES == 1 ? DOES_ALL : WEIGHS, LAST_ROLE = ROLES == 1 ? DOES_ALL : DIFFERENTIATES;

// The scores of a pair of warps, on their way from one to the other. The block meets at a barrier between two.
class Handover {
 public:
  __forceinline__ void give(const Sums<BLOCK_COLUMNS>& scores) {
    for_each_quad([&](float4& quad, int strip, int e) {
      quad = {scores[strip][e], scores[strip][e + 1], scores[strip][e + 2], scores[strip][e + 3]};
    });
    named_barrier_arrive<64>(1 + own_pair());
  }

  __forceinline__ void take(Sums<BLOCK_COLUMNS>& scores) {
    named_barrier_sync<64>(1 + own_pair());
    for_each_quad([&](float4 quad, int strip, int e) {
      scores[strip][e] = quad.x, scores[strip][e + 1] = quad.y, scores[strip][e + 2] = quad.z,
      scores[strip][e + 3] = quad.w;
    });
  }

  // A pair with nothing to hand over meets too. Otherwise racecheck overlooks the block's barrier, and reports the
  // pair's next copies as racing with the others' last reads.
  template <Role ROLE> __forceinline__ void sit_out() const {
    ROLE == WEIGHS ? named_barrier_arrive<64>(1 + own_pair()) : named_barrier_sync<64>(1 + own_pair());
  }

 private:
  static __forceinline__ int own_pair() { return warp_first_row() / WARP_ROWS; }

  template <class Visit> __forceinline__ void for_each_quad(Visit visit) {
    for_each_strip([&](int strip) {
#pragma unroll
      for (int e = 0; e < BLOCK_COLUMNS / 2; e += 4) {
        visit(quads_[own_pair()][strip][e / 4][threadIdx.x % 32], strip, e);
      }
    });
  }

  float4 quads_[BLOCK_ROWS / WARP_ROWS][WARP_STRIPS][BLOCK_COLUMNS / 8][32];
};

struct Shared {
  Operands<BLOCK_ROWS, !KEY_ROWS> rows;
  Columns columns[STAGES];
  SlicedProduct<BLOCK_COLUMNS> scores, dweights;
  Choose<ROLES == 2, Handover, Absent> handover;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && (ROLES == 1 || (FOR_SCORES && FOR_VALUES)));

using Blocks = VisitedBlocks<BLOCK_COLUMNS, DROPOUT_BLOCK>;

struct Tile : PassTile {
  Sequence rows;
  Sequence columns;
};

struct Gradients {
  Sums<FOR_SCORES ? slice_of(HEAD_SIZE) : 4> from_scores = {};
  Sums<FOR_VALUES ? slice_of(VALUE_SIZE) : 4> dv = {};
  float totals[WARP_STRIPS][2] = {};
  bool has_totals = RENORMALIZE;
};

template <class Rows, class Columns> __forceinline__ const auto& terms_among(const Rows& rows, const Columns& columns) {
  if constexpr (KEY_ROWS) {
    return columns.terms;
  } else {
    return rows.terms;
  }
}

// The types are parameters so that what a pass lacks is not compiled.
template <Role ROLE, class Gradient, class Room, class Stage, class Block, class Meanwhile>
__forceinline__ void add_block(Gradients& sums, ByStrip<Gradient>& gradients, Room& shared, const Stage& columns,
                               Block block, Meanwhile meanwhile) {
  const auto& terms = terms_among(shared.rows, columns);
  Sums<BLOCK_COLUMNS> scores = {}, dweights = {};
  if constexpr (ROLE != DIFFERENTIATES) {
    LeftOperand<Elem, BLOCK_COLUMNS> weights;
    shared.scores.template find<KEY_ROWS>(scores, shared.rows.for_scores, columns.for_scores, meanwhile);
    for_each_strip([&](int strip) {
      const bool meets_large = gradients[strip].meets_large(terms);
      sums.has_totals |= meets_large;
      gradients[strip].weigh(scores[strip], weights[strip], terms, block, gradients[strip].load(block), meets_large);
    });
    if constexpr (ROLE == WEIGHS) shared.handover.give(scores);
    if constexpr (FOR_VALUES) add_product_nn(sums.dv, weights, columns.for_dweights);
  }
  if constexpr (FOR_SCORES && ROLE != WEIGHS) {
    shared.dweights.template find<KEY_ROWS>(dweights, shared.rows.for_dweights, columns.for_dweights);
    if constexpr (ROLE == DIFFERENTIATES) meanwhile(), shared.handover.take(scores);
    for_each_strip([&](int strip) { gradients[strip].differentiate(scores[strip], dweights[strip], terms); });
    add_product_nn(sums.from_scores, scores, columns.for_scores);
  }
}

// In place of add_block, for a warp whose rows see nothing of the block.
template <Role ROLE, class Room> __forceinline__ void sit_out_block(Room& shared) {
  shared.scores.sit_out();
  if (FOR_SCORES) shared.dweights.sit_out();
  if constexpr (ROLE != DOES_ALL) shared.handover.template sit_out<ROLE>();
}

// What the tile's rows get from the columns of one query head.
template <Role ROLE, bool CAREFUL>
__forceinline__ void add_head(Gradients& sums, Shared& shared, const Params& p, const Tile& tile, int head) {
  const AttnProblem& forward = p.problem.forward;
  const int own_first = tile.first_row + warp_first_row(),
            column_head = KEY_ROWS ? head : divide(head, p.group_size).whole;
  const ScorePolicy policy = pass_policy(forward.rules, tile.batch, head, tile.rows.length, tile.columns.length);
  const KeyRange seen = columns_seen_by(policy, tile.first_row, tile.first_row + BLOCK_ROWS - 1);
  const KeyRange own = columns_seen_by(policy, own_first, own_first + WARP_ROWS - 1);
  const Blocks all =
      find_blocks<Blocks>(forward.rules, row_side(forward), tile.batch, head, tile.rows, tile.first_row, seen);
  const Blocks blocks =
      (KEY_ROWS && p.runs.value > 1 ? all.run(divide(tile.part, p.runs).rest, p.runs.value) : all).as_uniform();
  if (blocks.is_empty() || !tile.columns.length) return;
  const Columns::Source source{p.problem, tile.batch, column_head, tile.columns};
  __syncthreads();
  if (ROLE != WEIGHS) shared.columns[0].load<CAREFUL>(source, blocks.at(blocks.first, forward.rules).first_key);
  using Gradient = ScoreGradient<KEY_ROWS ? BLOCK_COLUMNS : BLOCK_ROWS, CAREFUL>;
  ByStrip<Gradient> gradients([&](int strip) {
    return Gradient(forward, tile.batch, head, own_first + 16 * strip, tile.rows.length, tile.columns.length);
  });
#pragma unroll 1
  for (int at = blocks.first, stage = 0; at < blocks.end; at = blocks.next(at), stage ^= STAGES - 1) {
    const auto block = blocks.at(at, forward.rules);
    // Past the last block, it loads zeros. That costs less than a branch.
    const int next =
        blocks.next(at) < blocks.end ? blocks.at(blocks.next(at), forward.rules).first_key : tile.columns.length;
    QueryRow next_terms;
    Columns& spare = shared.columns[stage ^ STAGES - 1];
    const auto load_next = [&] {
      if (ROLE == WEIGHS) return;
      next_terms = source.read_terms<CAREFUL>(next);
      if (STAGES == 2) spare.load_tiles(source, next);
    };
    wait_for_copies();
    __syncthreads();
    if (block.first_key < own.end && block.first_key + BLOCK_COLUMNS > own.begin) {
      add_block<ROLE>(sums, gradients, shared, shared.columns[stage], block, load_next);
    } else {
      load_next(), sit_out_block<ROLE>(shared);
    }
    if (STAGES == 1) __syncthreads();
    if (ROLE == WEIGHS) continue;
    if (STAGES == 1) spare.load_tiles(source, next);
    spare.set_terms<CAREFUL>(source, next, next_terms);
  }
  wait_for_copies();
  for_each_strip([&](int strip) {
    sums.totals[strip][0] = gradients[strip].total(0), sums.totals[strip][1] = gradients[strip].total(1);
  });
}

template <bool OF_VALUES, int N>
__forceinline__ void store_strip(const Params& p, const Tile& tile, int first_row, const TensorRef& gradient,
                                 const float (&sums)[N]) {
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

template <Role ROLE>
__forceinline__ void finish_strip(const Params& p, const Tile& tile, const Gradients& sums, int strip) {
  const int first_row = tile.first_row + warp_first_row() + 16 * strip;
  RowGradients<slice_of(HEAD_SIZE) / 2, slice_of(VALUE_SIZE) / 2> own;
  memcpy(own.from_scores, sums.from_scores[strip], sizeof(own.from_scores));
  memcpy(own.dv, sums.dv[strip], sizeof(own.dv));
  own.totals[0] = sums.totals[strip][0], own.totals[1] = sums.totals[strip][1], own.has_totals = sums.has_totals;
  own.finish(p.problem, tile.batch, tile.head, first_row, tile.rows.start, tile.rows.length);
  if constexpr (FOR_SCORES && ROLE != WEIGHS) {
    store_strip<false>(p, tile, first_row, KEY_ROWS ? p.problem.dk : p.problem.dq, own.from_scores);
  }
  if constexpr (FOR_VALUES && ROLE != DIFFERENTIATES) store_strip<true>(p, tile, first_row, p.problem.dv, own.dv);
}

template <Role ROLE> __forceinline__ void compute_tile(Shared& shared, const Params& p, const Tile& tile) {
  Gradients sums;
  with_needed_care(p.problem, [&](auto care) {
    constexpr bool CAREFUL = decltype(care)::IS_SET;
    if (ROLE != WEIGHS) shared.rows.load<CAREFUL>({p.problem, tile.batch, tile.head, tile.rows}, tile.first_row);
#pragma unroll 1
    for (int head = 0; head < (KEY_ROWS ? p.heads_a_part : 1); ++head) {
      add_head<ROLE, CAREFUL>(sums, shared, p, tile, tile.first_query_head + head);
    }
  });
  wait_for_copies();
  for_each_strip([&](int strip) { finish_strip<ROLE>(p, tile, sums, strip); });
}

// It starts afresh at each turn, since a scheduler would take registers from the main loop.
__forceinline__ Tile pick_tile(const Params& p, int turn) {
  const AttnProblem& forward = p.problem.forward;
  TilePlace place;
  if (p.order.tiles) {
    place = place_of_block<BLOCK_ROWS, !KEY_ROWS>(p.order, row_side(forward).batch);
  } else {
    const int heads = KEY_ROWS ? divide(forward.heads, p.group_size).whole * p.part_count.value : forward.heads;
    TileScheduler<BLOCK_ROWS, !KEY_ROWS> scheduler;
#pragma unroll 1
    do
      place =
          scheduler.next(row_side(forward), heads, {p.schedule.heads_a_section, p.schedule.last_heads, false}, nullptr);
    while (turn-- && place.batch >= 0);
  }
  if (place.batch < 0) return {{-1}};
  const auto found = [&](const Sequences& all) {
    const Sequence sequence = find_sequence(all, place.batch);
    return Sequence{uniform(sequence.start), uniform(sequence.length), true};
  };
  const int index = uniform(place.head),
            first_query_head = KEY_ROWS ? divide(index, p.runs).whole * p.heads_a_part : index;
  const auto [head, part] = divide(index, p.part_count);
  Tile tile{{uniform(place.batch), head, part, first_query_head, uniform(place.first_row)},
            found(row_side(forward)),
            found(KEY_ROWS ? forward.queries : forward.keys)};
  if constexpr (HAS_BLOCK_MASK && BLOCK_ROWS == MASK_SIDE) {
    tile.first_row = reordered_first_row(forward, tile, tile.rows);
  }
  return tile;
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 256 / BLOCK_THREADS)
    attention_backward_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (is_pass_needless(p.problem)) return;
  // There is a block for every tile, unless bad offsets make sequences overlap.
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const Tile tile = pick_tile(p, turn);
    if (tile.batch < 0) return;
    const bool weighs = ROLES == 1 || uniform(threadIdx.x < ROLE_THREADS);
    weighs ? compute_tile<FIRST_ROLE>(shared, p, tile) : compute_tile<LAST_ROLE>(shared, p, tile);
    if (!row_side(p.problem.forward).packed) return;
    __syncthreads();
  }
}
