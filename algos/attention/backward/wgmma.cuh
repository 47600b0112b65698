// One pass of attention's gradients for sm_90a: persistent, warp-specialised, on TMA and wgmma.
//
// The first warpgroup only moves data, a warp a job: one picks tiles and loads their rows, one loads the columns, one
// the queries' terms, and one stores the gradients. Each other warpgroup computes 64 of a tile's rows, and leaves its
// results where those rows were.
// The pass for dq picks its first tile under the end of the previous kernel, and the others run beside it.
// Constants: those of score_gradient.cuh, BLOCK_COLUMNS, SLAB_BYTES, STAGES, ROW_STAGES, SHARED_BYTES, and DRAIN:
// whether a block's last product is awaited before the next block starts, which frees its stage and registers sooner.
#include <oprkit/early_start.cuh>
#include "../shared/staged_bias.cuh"
#include "../shared/tile_scheduler.cuh"
#include <oprkit/wgmma.cuh>
#include "key_parts.cuh"
#include "pass_tile.cuh"
#include "score_gradient.cuh"

using namespace ok;

constexpr int CONSUMERS = 2;
constexpr int BLOCK_ROWS = 64 * CONSUMERS;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int KEY_BYTES = round_up(HEAD_SIZE * bytes_of<Elem>, SLAB_BYTES);
constexpr int VALUE_BYTES = round_up(VALUE_SIZE * bytes_of<Elem>, SLAB_BYTES);
constexpr int TERMS = KEY_ROWS ? BLOCK_COLUMNS : BLOCK_ROWS;

// q and diff, or k and v.
struct SideMaps {
  SequenceMap for_scores;
  SequenceMap for_dweights;
};

struct Params {
  SideMaps rows;
  SideMaps columns;
  SequenceMap from_scores;  // dq or dk
  SequenceMap dv;
  GradientProblem problem;
  KeyParts parts;
  int heads_a_part;  // a part of a tile of keys meets so many query heads,
  int runs;          // and of each, one of so many runs of queries
  Schedule schedule;
  StreamState state;
  SequenceMap bias;  // its channels are keys
};

using Blocks = VisitedBlocks<BLOCK_COLUMNS>;
static_assert(BLOCK_ROWS == MASK_SIDE);

struct Tile : PassTile {
  int row_start;
  int rows;
  int column_start;
  int columns;
  Blocks blocks;  // of columns, for the first query head
};

// A pass for dv alone loads only k, and leaves dv in its place.
constexpr int FIRST_BYTES = FOR_SCORES || KEY_BYTES > VALUE_BYTES ? KEY_BYTES : VALUE_BYTES;

using BiasBuffer = BiasTile<TERMS, KEY_ROWS ? BLOCK_ROWS : BLOCK_COLUMNS>;

struct Shared {
  SwizzledTile<BLOCK_ROWS, FIRST_BYTES + FOR_SCORES * VALUE_BYTES, SLAB_BYTES> rows[ROW_STAGES];
  SwizzledTile<BLOCK_COLUMNS, KEY_BYTES, SLAB_BYTES> for_scores[STAGES];
  SwizzledTile<BLOCK_COLUMNS, VALUE_BYTES, SLAB_BYTES> for_dweights[STAGES];
  QueryTerms<TERMS> terms[KEY_ROWS ? STAGES : ROW_STAGES];
  TileQueue<Tile> tiles;
  Ring<ROW_STAGES> row_ring;
  Ring<STAGES> column_ring;
  Barrier results_ready[ROW_STAGES];

  // The rows of q or k, and then of their gradient.
  __forceinline__ auto& first_rows(int stage) { return rows[stage].part<0, KEY_BYTES>(); }
  // The rows of diff or v, and then of dv.
  __forceinline__ auto& second_rows(int stage) { return rows[stage].part<FOR_SCORES * KEY_BYTES, VALUE_BYTES>(); }
  // It travels with the columns.
  __forceinline__ BiasBuffer& bias(int stage) { return reinterpret_cast<BiasBuffer*>(this + 1)[stage]; }
};
static_assert(sizeof(Shared) + STAGES_BIAS * STAGES * sizeof(BiasBuffer) <= SHARED_BYTES);

// A tile of keys meets its query heads in turn.
template <class Work> __forceinline__ void for_each_query_head(const Params& p, const Tile& tile, Work work) {
  const int end = tile.first_query_head + (KEY_ROWS ? p.heads_a_part : 1);
  int head = tile.first_query_head;
#pragma unroll 1
  do work(head);
  while (++head < end);
}

// For `count` of a tile's rows. But for a block mask, all the query heads that a tile of keys meets see the same.
__forceinline__ KeyRange columns_seen_by(const AttnProblem& forward, const Tile& tile, int first_row, int count) {
  const ScorePolicy policy = pass_policy(forward.rules, tile.batch, tile.first_query_head, tile.rows, tile.columns);
  return columns_seen_by(policy, first_row, first_row + count - 1);
}

__forceinline__ Blocks find_columns(const Params& p, const Tile& tile, int head) {
  const AttnProblem& forward = p.problem.forward;
  const KeyRange seen = columns_seen_by(forward, tile, tile.first_row, BLOCK_ROWS);
  const Blocks all = find_blocks<Blocks>(forward.rules, row_side(forward), tile.batch, head,
                                         {tile.row_start, tile.rows}, tile.first_row, seen);
  return KEY_ROWS ? all.run(tile.part % p.runs, p.runs) : all;
}

__forceinline__ bool has_own_columns(const Params& p, const Tile& tile, int head) {
  return HAS_BLOCK_MASK && KEY_ROWS && p.problem.forward.rules.lists.tiles_a_head && head != tile.first_query_head;
}

template <class Work> __forceinline__ void for_each_block(const Params& p, const Tile& tile, Work work) {
  for_each_query_head(p, tile, [&](int head) {
    const Blocks blocks = has_own_columns(p, tile, head) ? find_columns(p, tile, head) : tile.blocks;
#pragma unroll 1
    for (int at = blocks.first; at < blocks.end; at = blocks.next(at)) {
      work(head, blocks.at(at, p.problem.forward.rules));
    }
  });
}

__forceinline__ int count_parts(const Params& p) { return KEY_ROWS ? p.parts.count : 1; }

__forceinline__ Tile make_tile(const Params& p, const TilePlace& place) {
  if (place.batch < 0) return Tile{{-1}};
  const AttnProblem& forward = p.problem.forward;
  const auto [batch, index, first_row] = place;
  const Sequence rows = find_sequence(row_side(forward), batch);
  const Sequence columns = find_sequence(KEY_ROWS ? forward.queries : forward.keys, batch);
  const int parts = count_parts(p), first_query_head = KEY_ROWS ? index / p.runs * p.heads_a_part : index;
  Tile tile{{batch, index / parts, index % parts, first_query_head, first_row},
            rows.start,
            rows.length,
            columns.start,
            columns.length};
  if constexpr (HAS_BLOCK_MASK) tile.first_row = reordered_first_row(forward, tile, rows);
  tile.blocks = find_columns(p, tile, first_query_head);
  return tile;
}

__forceinline__ void schedule_and_load_rows(Shared& shared, const Params& p) {
  const AttnProblem& forward = p.problem.forward;
  const int heads = KEY_ROWS ? forward.heads / forward.group_size * p.parts.count : forward.heads;
  TileScheduler<BLOCK_ROWS, !KEY_ROWS> scheduler;
  Cursor<ROW_STAGES> at;
  const auto pick = [&] {
    return make_tile(p, scheduler.next(row_side(forward), heads, p.schedule, own_counters(p.state)));
  };
  if (KEY_ROWS || HAS_BLOCK_MASK || has_lengths(forward.queries) || has_lengths(forward.keys)) {
    wait_for_terms(p.problem);
  }
  shared.tiles.fill(pick, [&](const Tile& tile) {
    const auto load = [&](auto& buffer, const SequenceMap& tensor) {
      const BoxCorner from = find_corner(tensor, tile.batch, tile.head, tile.row_start, tile.rows, tile.first_row);
      buffer.template load<Elem>(tensor.map, from, shared.row_ring.full[at.stage], 0, FINAL);
    };
    shared.row_ring.wait_empty(at);
    if (!KEY_ROWS) wait_for_terms(p.problem);
    if (elect_one()) {
      shared.row_ring.full[at.stage].arrive_expecting(BLOCK_ROWS * (KEY_BYTES + FOR_SCORES * VALUE_BYTES));
      load(shared.first_rows(at.stage), p.rows.for_scores);
      if (FOR_SCORES) load(shared.second_rows(at.stage), p.rows.for_dweights);
    }
    at.advance();
  });
  outlast_previous_pass();
}

__forceinline__ void load_bias(Shared& shared, const Params& p, const Tile& tile, int head, int first_column,
                               int stage) {
  Barrier& landed = shared.column_ring.full[stage];
  const BoxCorner from = find_corner(p.bias, tile.batch, head, 0, KEY_ROWS ? tile.columns : tile.rows,
                                     KEY_ROWS ? first_column : tile.first_row);
  landed.expect(sizeof(BiasBuffer));
  shared.bias(stage).fetch(p.bias, from, KEY_ROWS ? tile.first_row : first_column, landed);
}

__forceinline__ void load_columns(Shared& shared, const Params& p) {
  const AttnProblem& forward = p.problem.forward;
  Cursor<STAGES> at;
  wait_for_terms(p.problem);
  shared.tiles.for_each([&](const Tile& tile) {
    const int kv_head = tile.head / forward.group_size;
    for_each_block(p, tile, [&](int head, auto block) {
      const int first = block.first_key;
      prefetch_bits(forward.rules, block);
      const auto load = [&](auto& buffer, const SequenceMap& tensor) {
        const BoxCorner from =
            find_corner(tensor, tile.batch, KEY_ROWS ? head : kv_head, tile.column_start, tile.columns, first);
        buffer.template load<Elem>(tensor.map, from, shared.column_ring.full[at.stage]);
      };
      shared.column_ring.wait_empty(at);
      if (elect_one()) {
        if (is_bias_staged(forward.rules)) load_bias(shared, p, tile, head, first, at.stage);
        shared.column_ring.full[at.stage].arrive_expecting(BLOCK_COLUMNS * (KEY_BYTES + VALUE_BYTES));
        load(shared.for_scores[at.stage], p.columns.for_scores);
        load(shared.for_dweights[at.stage], p.columns.for_dweights);
      }
      at.advance();
    });
  });
}

// The terms travel in the ring of their queries. They are read before their place in it is free.
template <bool CAREFUL, int RING_STAGES>
__forceinline__ void load_terms(Shared& shared, const Params& p, Ring<RING_STAGES>& ring) {
  Cursor<RING_STAGES> at;
  shared.tiles.for_each([&](const Tile& tile) {
    const auto load = [&](int head, int first) {
      const int start = KEY_ROWS ? tile.column_start : tile.row_start, length = KEY_ROWS ? tile.columns : tile.rows;
      const int lane = threadIdx.x % 32;
      QueryRow rows[ceil_div(TERMS, 32)];
#pragma unroll
      for (int i = 0; 32 * i < TERMS; ++i) {
        const int query = (CAREFUL ? uniform(first) : first) + 32 * i + lane;  // or NVRTC 13.5 spills here
        rows[i] = read_row<CAREFUL>(p.problem, tile.batch, head, start, length, query);
      }
      ring.wait_empty(at);
#pragma unroll
      for (int i = 0; 32 * i < TERMS; ++i) {
        if (32 * i + lane < TERMS) {
          shared.terms[at.stage].template set<CAREFUL>(32 * i + lane, p.problem.forward.rules, rows[i]);
        }
      }
      ring.full[at.stage].arrive();
      at.advance();
    };
    KEY_ROWS ? for_each_block(p, tile, [&](int head, auto block) { load(head, block.first_key); })
             : load(tile.head, tile.first_row);
  });
}

__forceinline__ void store_results(Shared& shared, const Params& p) {
  Cursor<ROW_STAGES> at;
  shared.tiles.for_each([&](const Tile& tile) {
    const auto store = [&](const auto& buffer, const SequenceMap& tensor) {
      const int rows = rows_to_write(row_side(p.problem.forward), tile.rows);
      const BoxCorner to = find_corner(tensor, tile.batch, tile.head, tile.row_start, rows, tile.first_row);
      buffer.template store<Elem>(tensor.map, to, 0, FINAL);
    };
    shared.results_ready[at.stage].wait(at.parity);
    if (count_parts(p) == 1 && elect_one()) {
      if (FOR_SCORES && (KEY_ROWS || p.problem.dq.data)) store(shared.first_rows(at.stage), p.from_scores);
      if (FOR_VALUES) store(shared.second_rows(at.stage), p.dv);
      drain_stores();
    }
    __syncwarp();
    shared.row_ring.release(at);
  });
}

template <bool CAREFUL> class Consumer {
  using Sums = RowGradients<sums_a_thread(KEY_BYTES / bytes_of<Elem>), sums_a_thread(VALUE_BYTES / bytes_of<Elem>)>;

 public:
  __forceinline__ Consumer(Shared& shared, const Params& p, int index)
      : shared_(shared), p_(p), problem_(p.problem), index_(index) {}

  __forceinline__ void compute(const Tile& tile) {
    const AttnProblem& forward = problem_.forward;
    const int first_row = tile.first_row + 64 * index_;
    // These 64 rows may see fewer blocks than the tile does, or none.
    const Blocks blocks =
        HAS_BLOCK_MASK ? tile.blocks : tile.blocks.within(columns_seen_by(forward, tile, first_row, 64)).as_uniform();
    const int blocks_before = HAS_BLOCK_MASK ? 0 : tile.blocks.count_before(blocks);
    const int blocks_after = HAS_BLOCK_MASK ? 0 : tile.blocks.count_after(blocks);

    Sums sums;
    shared_.row_ring.wait_full(row_at_);
    for_each_query_head(p_, tile, [&](int head) {
      ScoreGradient<TERMS, CAREFUL> gradient(forward, tile.batch, head, tile.first_row + warp_row(), tile.rows,
                                             tile.columns);
      skip_blocks(blocks_before);
      const Blocks own = has_own_columns(p_, tile, head) ? find_columns(p_, tile, head) : blocks;
      if (const Blocks met = HAS_BLOCK_MASK ? own.as_uniform() : own; !met.is_empty()) add_blocks(sums, gradient, met);
      if (KEY_ROWS) skip_blocks(blocks_after);
      sums.totals[0] = gradient.total(0), sums.totals[1] = gradient.total(1);
    });
    sums.finish(problem_, tile.batch, tile.head, tile.first_row + warp_row(), tile.row_start, tile.rows);
    hand_over(sums, tile, warp_row());
    if (!KEY_ROWS) skip_blocks(blocks_after);
  }

 private:
  __forceinline__ int warp_row() const { return 64 * index_ + threadIdx.x / 32 % 4 * 16; }

  // The weights are computed under the product for their gradients, and those are used under the product for dv.
  template <class Sums>
  __forceinline__ void add_blocks(Sums& sums, ScoreGradient<TERMS, CAREFUL>& gradient, const Blocks& blocks) {
    Cursor<STAGES> finished = at_;
    const bool has_large_row = !KEY_ROWS && gradient.meets_large(shared_.terms[KEY_ROWS ? 0 : row_at_.stage]);
    sums.has_totals |= has_large_row;
#pragma unroll 1
    for (int block = blocks.first; block < blocks.end; block = blocks.next(block), at_.advance()) {
      const auto columns = blocks.at(block, problem_.forward.rules);
      const auto& for_scores = shared_.for_scores[at_.stage];
      const auto& for_dweights = shared_.for_dweights[at_.stage];
      const auto& terms = shared_.terms[KEY_ROWS ? at_.stage : row_at_.stage];
      float scores[BLOCK_COLUMNS / 2], dweights[BLOCK_COLUMNS / 2];
      unsigned weights[BLOCK_COLUMNS / 4], dscores[BLOCK_COLUMNS / 4];

      shared_.column_ring.wait_full(at_);
      const bool meets_large = KEY_ROWS ? gradient.meets_large(terms) : has_large_row;
      float bases[BLOCK_COLUMNS / 4], deltas[BLOCK_COLUMNS / 4];
      if constexpr (STARTS_FROM_TERMS) {
        gradient.read_columns(bases, terms.base), gradient.read_columns(deltas, terms.delta);
        // Filling the second later would make ptxas wait between the two products.
        fill_columns(scores, bases), pin(scores);
        if constexpr (FOR_SCORES) fill_columns(dweights, deltas), pin(dweights);
      }
      start_product_nt<Elem, round_up(HEAD_SIZE, mma_depth<Elem>), STARTS_FROM_TERMS>(
          scores, shared_.first_rows(row_at_.stage), 64 * index_, for_scores);
      if constexpr (FOR_SCORES) {
        start_product_nt<Elem, round_up(VALUE_SIZE, mma_depth<Elem>), STARTS_FROM_TERMS>(
            dweights, shared_.second_rows(row_at_.stage), 64 * index_, for_dweights);
      }
      auto loaded = gradient.load(columns);
      if (is_bias_staged(problem_.forward.rules)) {
        KEY_ROWS ? loaded.bias.read_turned(shared_.bias(at_.stage), warp_row())
                 : loaded.bias.read(shared_.bias(at_.stage), warp_row());
      }
      wgmma_wait<FOR_SCORES>(scores);
      if (!DRAIN && block != blocks.first) release(finished);
      gradient.weigh(scores, weights, terms, columns, loaded, meets_large);
      if constexpr (FOR_VALUES) start_product_nn<Elem>(sums.dv, weights, for_dweights);
      if constexpr (FOR_SCORES) {
        // This wait passes at once, but its branch stops ptxas from hoisting the next one above the exponentials.
        pin(scores);
        shared_.column_ring.wait_full(at_);
        wgmma_wait<FOR_VALUES>(dweights);
        gradient.differentiate(scores, dweights, terms);
        pack_fragment<Elem>(dscores, scores);
        start_product_nn<Elem>(sums.from_scores, dscores, for_scores);
        if constexpr (FOR_VALUES) wgmma_wait<1>(sums.dv);
      }
      if (DRAIN) drain(sums, finished);
    }
    if (!DRAIN) drain(sums, finished);
  }

  __forceinline__ void drain(Sums& sums, Cursor<STAGES>& finished) {
    FOR_SCORES ? wgmma_wait<0>(sums.from_scores) : wgmma_wait<0>(sums.dv);
    release(finished);
  }

  // Each lane that reads terms from a stage arrives by itself.
  __forceinline__ void release(Cursor<STAGES>& at) {
    if (KEY_ROWS) {
      shared_.column_ring.release_by_lanes(at);
    } else {
      shared_.column_ring.release(at);
    }
  }

  __forceinline__ void skip_blocks(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      shared_.column_ring.wait_full(at_);
      release(at_);
    }
  }

  // A warp overwrites only its own rows.
  __forceinline__ void hand_over(const Sums& sums, const Tile& tile, int first_row) {
    if (count_parts(p_) == 1) {
      if (FOR_SCORES) write_rows(shared_.first_rows(row_at_.stage), first_row, sums.from_scores);
      if (FOR_VALUES) write_rows(shared_.second_rows(row_at_.stage), first_row, sums.dv);
    } else {
      const KeyPart own{p_.parts, problem_.forward.keys, tile.batch, tile.head, tile.part, tile.row_start, tile.rows};
      if constexpr (FOR_SCORES) own.store<false>(sums.from_scores, tile.first_row + first_row);
      if constexpr (FOR_VALUES) own.store<true>(sums.dv, tile.first_row + first_row);
    }
    fence_async_proxy();
    shared_.results_ready[row_at_.stage].arrive();
    row_at_.advance();
  }

  template <class Buffer, int N>
  static __forceinline__ void write_rows(Buffer& buffer, int first_row, const float (&values)[N]) {
    unsigned pairs[N / 2];
    pack_fragment<Elem>(pairs, values);
    buffer.write_rows(first_row, pairs);
  }

  Shared& shared_;
  const Params& p_;
  const GradientProblem& problem_;
  const int index_;
  Cursor<ROW_STAGES> row_at_;
  Cursor<STAGES> at_;
};

extern "C" __global__ void __launch_bounds__(128 * (1 + CONSUMERS), 1)
    attention_backward_wgmma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_map(p.rows.for_scores.map), prefetch_map(p.rows.for_dweights.map);
    prefetch_map(p.columns.for_scores.map), prefetch_map(p.columns.for_dweights.map);
    shared.tiles.init(3 + CONSUMER_WARPS);
    shared.row_ring.init(KEY_ROWS ? 1 : 1 + 32, 1);
    shared.column_ring.init(KEY_ROWS ? 1 + 32 : 1, (KEY_ROWS ? 32 : 1) * CONSUMER_WARPS);
    for (Barrier& ready : shared.results_ready) ready.init(32 * CONSUMER_WARPS);
    publish_barrier_init();
  }
  __syncthreads();
  if (is_pass_needless(p.problem)) return;

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) {
      schedule_and_load_rows(shared, p);
    } else if (warp == 1) {
      load_columns(shared, p);
    } else if (warp == 2) {
      wait_for_terms(p.problem);
      with_needed_care(p.problem, [&](auto care) {
        constexpr bool CAREFUL = decltype(care)::IS_SET;
        KEY_ROWS ? load_terms<CAREFUL>(shared, p, shared.column_ring) : load_terms<CAREFUL>(shared, p, shared.row_ring);
      });
    } else {
      wait_for_terms(p.problem);
      store_results(shared, p);
    }
  } else {
    grow_registers<232>();
    wait_for_terms(p.problem);
    with_needed_care(p.problem, [&](auto care) {
      Consumer<decltype(care)::IS_SET> consumer(shared, p, warp / 4 - 1);
      shared.tiles.for_each([&](const Tile& tile) { consumer.compute(tile); });
    });
  }
}
