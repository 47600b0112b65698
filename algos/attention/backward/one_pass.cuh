// All of attention's gradients in one pass of five products, for sm_90a: persistent and warp-specialised.
//
// A tile of 128 keys stays in shared memory, and two warpgroups sum dk and dv for 64 of them each. A step meets one
// block of one head's queries, from the last block to the first, and gives it a share of dq. That product needs both
// warpgroups' score gradients, so it runs a step late, and neither has to wait for the other. Shares are added in the
// order of their keys.
// At head size 64, steps of 128 queries gain nothing, and nor does running the product for dk a step late.
// The first warpgroup only moves data: one warp picks tiles and loads their keys, one loads queries, and two pass on
// sums.
// Constants: those of score_gradient.cuh, WIDTH (of a head, padded), STAGES, KEY_STAGES, DSCORE_STAGES, SHARED_BYTES.
#include <oprkit/divisor.cuh>
#include <oprkit/early_start.cuh>
#include <oprkit/wgmma.cuh>
#include "../shared/ordered_sums.cuh"
#include "../shared/sequence_map.cuh"
#include "../shared/tile_scheduler.cuh"
#include "key_parts.cuh"
#include "score_gradient.cuh"

using namespace ok;

constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int BLOCK_KEYS = 64 * CONSUMERS, BLOCK_QUERIES = SUM_SIDE;
constexpr int SLAB_BYTES = 128, ROW_BYTES = WIDTH * bytes_of<Elem>, SLABS = ROW_BYTES / SLAB_BYTES;
constexpr bool HOLDS_KEYS = SLABS == 1;  // narrow heads leave registers for K and V

static_assert(SLABS == 1 || SLABS == CONSUMERS);
static_assert(!ADJUST_SCORES && !DROPOUT, "one ScoreGradient serves all the heads of a group");

struct Params {
  SequenceMap k;
  SequenceMap v;
  SequenceMap q;
  SequenceMap diff;
  SequenceMap dq;
  SequenceMap dk;
  SequenceMap dv;
  GradientProblem problem;
  KeyParts parts;
  float* dq_sums;  // [head][block][slab]
  int* progress;   // likewise
  int blocks_a_head;
  Divisor group_size;
  bool keeps_order;
  Schedule schedule;
  StreamState state;
};

using Blocks = KeyBlocks<BLOCK_QUERIES>;

// A unit is a block of one of the group's heads: block * group_size + head. A tile's parts take them in turn.
struct Tile {
  int batch;
  int kv_head;
  int part;
  int first_key;
  int key_start;
  int keys;
  int query_start;
  int queries;
  int last_unit;
  int steps;
  int earlier_end;  // the tile before has a share in the blocks under this
  int later_first;  // and the next one in those from this on
};

struct Step {
  int block;
  int head;
};

struct Shared {
  SwizzledTile<BLOCK_KEYS, ROW_BYTES, SLAB_BYTES> k[KEY_STAGES];
  SwizzledTile<BLOCK_KEYS, ROW_BYTES, SLAB_BYTES> v[KEY_STAGES];
  SwizzledTile<BLOCK_QUERIES, ROW_BYTES, SLAB_BYTES> q[STAGES];
  SwizzledTile<BLOCK_QUERIES, ROW_BYTES, SLAB_BYTES> diff[STAGES];
  SwizzledTile<BLOCK_KEYS, BLOCK_QUERIES * bytes_of<Elem>, SLAB_BYTES> dscores[DSCORE_STAGES];
  SumQuarter sums[CONSUMERS][4];
  QueryTerms<BLOCK_QUERIES> terms[STAGES];
  TileQueue<Tile> tiles;
  Ring<KEY_STAGES> key_ring;
  Ring<STAGES> query_ring;
  Ring<DSCORE_STAGES> dscore_ring;
  SumSignals signals[CONSUMERS];
  Barrier nearly_loaded;

  __forceinline__ SumPort port(int consumer) { return {sums[consumer], signals[consumer]}; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ Tile make_tile(const Params& p, const TilePlace& place) {
  if (place.batch < 0) return Tile{-1};
  const AttnProblem& forward = p.problem.forward;
  const Sequence keys = find_sequence(forward.keys, place.batch), queries = find_sequence(forward.queries, place.batch);
  const int parts = p.parts.count, kv_head = place.head / parts, part = place.head % parts;
  const ScorePolicy policy(forward.rules, place.batch, 0, queries.length, keys.length);
  const auto blocks_of = [&](int first_key) {
    return Blocks::covering(policy.queries_seeing(first_key, first_key + BLOCK_KEYS - 1));
  };
  const Blocks own = blocks_of(place.first_row), later = blocks_of(place.first_row + BLOCK_KEYS);
  const auto units_under = [&](int block) { return (block * forward.group_size + parts - 1 - part) / parts; };
  return {place.batch,
          kv_head,
          part,
          place.first_row,
          keys.start,
          keys.length,
          queries.start,
          queries.length,
          units_under(own.first) * parts + part,
          units_under(own.end) - units_under(own.first),
          place.first_row ? blocks_of(place.first_row - BLOCK_KEYS).end : 0,
          later.is_empty() ? own.end : later.first};
}

// Steps count down to 0, as their units do.
__forceinline__ Step find_step(const Params& p, const Tile& tile, int index) {
  const auto [block, within] = divide(tile.last_unit + index * p.parts.count, p.group_size);
  return {block, tile.kv_head * p.group_size.value + within};
}

// Each warpgroup gives one slab of every step's share of dq, or if there is only one, that of every other step.
__forceinline__ bool gives_share(int consumer, int step) { return SLABS == CONSUMERS || step % 2 == consumer; }
__forceinline__ int slab_of(int consumer) { return consumer % SLABS; }

// A tile is drawn late, because those drawn after it may be waiting for its shares.
__forceinline__ void schedule_and_load_keys(Shared& shared, const Params& p) {
  const AttnProblem& forward = p.problem.forward;
  const int heads = forward.heads / forward.group_size * p.parts.count;
  TileScheduler<BLOCK_KEYS, false, true> scheduler;
  Cursor<KEY_STAGES> at;
  Cursor<1> notice;
  const auto pick = [&] {
    return make_tile(p, scheduler.next(forward.keys, heads, p.schedule, own_counters(p.state)));
  };
  shared.tiles.fill(pick, [&](const Tile& tile) {
    const BoxCorner k = find_corner(p.k, tile.batch, tile.kv_head, tile.key_start, tile.keys, tile.first_key);
    const BoxCorner v = find_corner(p.v, tile.batch, tile.kv_head, tile.key_start, tile.keys, tile.first_key);
    if (KEY_STAGES == 1 && elect_one()) {
      for (int column = 0; column < WIDTH; column += 64) {
        prefetch_box(p.k.map, column, k), prefetch_box(p.v.map, column, v);
      }
    }
    shared.key_ring.wait_empty(at);
    if (elect_one()) {
      Barrier& done = shared.key_ring.full[at.stage];
      done.arrive_expecting(2 * BLOCK_KEYS * ROW_BYTES);
      shared.k[at.stage].load<Elem>(p.k.map, k, done, 0, FINAL);
      shared.v[at.stage].load<Elem>(p.v.map, v, done, 0, FINAL);
    }
    at.advance();
    shared.nearly_loaded.wait(notice.parity);
    notice.advance();
  });
  outlast_previous_pass();
}

// The terms travel with their queries. They are read ahead, for as many steps as one read's latency would hold up.
template <bool CAREFUL> __forceinline__ void load_queries(Shared& shared, const Params& p) {
  constexpr int AHEAD = CAREFUL ? 1 : CONSUMERS / SLABS;
  Cursor<STAGES> at;
  shared.tiles.for_each_in_place([&](const Tile& tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int top = tile.steps - 1; top >= 0; top -= AHEAD) {
      QueryRow rows[AHEAD][2];
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; ++i) {
        const auto [block, head] = find_step(p, tile, max(top - i / 2, 0));
        const int query = block * BLOCK_QUERIES + i % 2 * 32 + lane;
        rows[i / 2][i % 2] = read_row<CAREFUL>(p.problem, tile.batch, head, tile.query_start, tile.queries, query);
      }
#pragma unroll
      for (int i = 0; i < AHEAD && i <= top; ++i, at.advance()) {
        const Step step = find_step(p, tile, top - i);
        Barrier& done = shared.query_ring.full[at.stage];
        const auto load = [&](auto& buffer, const SequenceMap& tensor) {
          const int first = step.block * BLOCK_QUERIES;
          buffer.template load<Elem>(
              tensor.map, find_corner(tensor, tile.batch, step.head, tile.query_start, tile.queries, first), done);
        };
        shared.query_ring.wait_empty(at);
        if (elect_one()) {
          done.arrive_expecting(2 * BLOCK_QUERIES * ROW_BYTES);
          load(shared.q[at.stage], p.q), load(shared.diff[at.stage], p.diff);
        }
        for (int half = 0; half < 2; ++half) {
          shared.terms[at.stage].template set<CAREFUL>(32 * half + lane, p.problem.forward.rules, rows[i][half]);
        }
        done.arrive();
      }
    }
    shared.nearly_loaded.arrive_warp();
  });
}

__forceinline__ void pass_on_sums(Shared& shared, const Params& p, int consumer) {
  const AttnProblem& forward = p.problem.forward;
  SumPasser passer(shared.port(consumer), p.keeps_order);
  shared.tiles.for_each_in_place([&](const Tile& tile) {
    const int first_block = forward.queries.packed ? tile.query_start / BLOCK_QUERIES + tile.batch
                                                   : tile.batch * ceil_div(forward.queries.rows, BLOCK_QUERIES);
#pragma unroll 1
    for (int index = tile.steps - 1; index >= 0; --index) {
      if (!gives_share(consumer, index)) continue;
      const Step step = find_step(p, tile, index);
      const int sum = (step.head * p.blocks_a_head + first_block + step.block) * SLABS + slab_of(consumer);
      const Share share{p.dq_sums + static_cast<long long>(sum) * SUM_FLOATS, p.progress + sum,
                        tile.first_key / BLOCK_KEYS, step.block >= tile.earlier_end, step.block < tile.later_first};
      passer.pass(share, index < CONSUMERS / SLABS, [&](const SumQuarter& quarter, int row) {
        const int query = step.block * BLOCK_QUERIES + row;
        const BoxCorner to = find_corner(p.dq, tile.batch, step.head, tile.query_start, tile.queries, query);
        store_box(&quarter.rounded[0], p.dq.map, SUM_SIDE * slab_of(consumer), to, FINAL);
      });
    }
#pragma unroll 1
    for (int column = 0; column < WIDTH && p.parts.count == 1; column += SUM_SIDE) {
      passer.pass_whole([&](const SumQuarter& quarter, int row) {
        const int key = tile.first_key + 64 * consumer + row, keys = rows_to_write(forward.keys, tile.keys);
        const auto store = [&](const auto& rows, const SequenceMap& tensor) {
          store_box(&rows, tensor.map, column, find_corner(tensor, tile.batch, tile.kv_head, tile.key_start, keys, key),
                    FINAL);
        };
        store(quarter.rounded[0], p.dk), store(quarter.rounded[1], p.dv);
      });
    }
    passer.announce();
  });
}

template <bool CAREFUL> class Consumer {
  using Sums = RowGradients<sums_a_thread(WIDTH), sums_a_thread(WIDTH)>;
  using Gradient = ScoreGradient<BLOCK_QUERIES, CAREFUL>;
  // Reads of the terms queue behind the products' own, so they start a phase before they are needed.
  static constexpr bool READS_AHEAD = !STARTS_FROM_TERMS && !CAREFUL;

 public:
  __forceinline__ Consumer(Shared& shared, const Params& p, int index) : shared_(shared), p_(p), index_(index) {}

  __forceinline__ void compute(const Tile& tile) {
    Sums sums;
    shared_.key_ring.wait_full(key_at_);
    if (const int steps = uniform(tile.steps)) {
      Gradient gradient(p_.problem.forward, tile.batch, 0, tile.first_key + warp_row(), tile.keys, tile.queries);
      gradient.hide_padded_rows();
      add_steps(sums, gradient, steps, uniform(tile.last_unit));
    } else {
      shared_.key_ring.release(key_at_);
    }
    const int first_key = tile.first_key + warp_row();
    sums.finish(p_.problem, tile.batch, tile.kv_head, first_key, tile.key_start, tile.keys);
    if (p_.parts.count == 1) {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) giver_.give_whole(shared_.port(index_), sums.from_scores, sums.dv, slab);
    } else {
      const KeyPart own{p_.parts,  p_.problem.forward.keys, tile.batch, tile.kv_head,
                        tile.part, tile.key_start,          tile.keys};
      own.store<false>(sums.from_scores, first_key), own.store<true>(sums.dv, first_key);
    }
  }

 private:
  __forceinline__ int warp_row() const { return 64 * index_ + threadIdx.x / 32 % 4 * 16; }

  // The weights are computed under the product for their gradients, those under the product for dv, and a share of dq
  // leaves under the product for dk.
  __forceinline__ void add_steps(Sums& sums, Gradient& gradient, int steps, int last_unit) {
    unsigned keys[WIDTH / 4], values[WIDTH / 4];
    if (HOLDS_KEYS) {
      shared_.k[key_at_.stage].read_rows(keys, warp_row()), shared_.v[key_at_.stage].read_rows(values, warp_row());
    }
    float dq[32];
#pragma unroll 1
    for (int step = steps - 1; step >= 0; --step) {
      const auto &q = shared_.q[at_.stage], &diff = shared_.diff[at_.stage];
      const auto& terms = shared_.terms[at_.stage];
      const bool follows = step < steps - 1;
      float scores[BLOCK_QUERIES / 2], dweights[BLOCK_QUERIES / 2];
      unsigned weights[BLOCK_QUERIES / 4], dscores[BLOCK_QUERIES / 4];

      shared_.query_ring.wait_full(at_);
      const bool meets_large = gradient.meets_large(terms);
      float bases[BLOCK_QUERIES / 4], deltas[BLOCK_QUERIES / 4];
      if constexpr (STARTS_FROM_TERMS) {
        gradient.read_columns(bases, terms.base), gradient.read_columns(deltas, terms.delta);
        fill_columns(scores, bases), pin(scores);
        fill_columns(dweights, deltas), pin(dweights);
      }
      start_scores<HEAD_SIZE>(scores, keys, shared_.k[key_at_.stage], q);
      start_scores<VALUE_SIZE>(dweights, values, shared_.v[key_at_.stage], diff);
      if (READS_AHEAD) gradient.read_columns(bases, terms.base), pin(bases);
      wgmma_wait<1>(scores);
      if (READS_AHEAD) gradient.read_columns(deltas, terms.delta);
      const int block = divide(last_unit + step * p_.parts.count, p_.group_size).whole;
      gradient.weigh(scores, weights, terms, {block * BLOCK_QUERIES}, meets_large, READS_AHEAD ? bases : nullptr);
      start_product_nn<Elem>(sums.dv, weights, diff);

      // Its branch also stops ptxas from hoisting the next wait above the exponentials.
      pin(scores);
      shared_.dscore_ring.wait_empty(dscores_at_);
      wgmma_wait<1>(dweights);
      gradient.differentiate(scores, dweights, terms, READS_AHEAD ? deltas : nullptr);
      pack_fragment<Elem>(dscores, scores);
      shared_.dscores[dscores_at_.stage].write_rows_often(warp_row(), dscores);

      if (follows && gives_share(index_, step + 1)) {
        start_dq(dq);
        start_product_nn<Elem>(sums.from_scores, dscores, q);
        wgmma_wait<1>(dq);
        give_dq(dq);  // its fence serves the score gradients too
      } else {
        start_product_nn<Elem>(sums.from_scores, dscores, q);
        wgmma_wait<1>();
        fence_async_proxy();  // before the wait, it crashes NVRTC 12.8 and 12.9
      }
      __syncwarp();
      shared_.dscore_ring.full[dscores_at_.stage].arrive_warp();
      pin(sums.dv);
      dscores_at_.advance();
      wgmma_wait<0>(sums.from_scores);
      shared_.query_ring.release_by_lanes(at_);
    }
    if (!gives_share(index_, 0)) return shared_.key_ring.release(key_at_);
    start_dq(dq);
    wgmma_wait<0>(dq);
    shared_.key_ring.release(key_at_);
    give_dq(dq);
  }

  template <int SIZE, class Held, class Rows, class Columns>
  __forceinline__ void start_scores(float (&scores)[BLOCK_QUERIES / 2], const Held& held, const Rows& rows,
                                    const Columns& columns) {
    if constexpr (HOLDS_KEYS) {
      start_product_nt<Elem, round_up(SIZE, mma_depth<Elem>), STARTS_FROM_TERMS>(scores, held, columns);
    } else {
      start_product_nt<Elem, round_up(SIZE, mma_depth<Elem>), STARTS_FROM_TERMS>(scores, rows, 64 * index_, columns);
    }
  }

  // These two are for the step before.
  __forceinline__ void start_dq(float (&dq)[32]) {
    const auto at = dscores_at_.previous();
    shared_.dscore_ring.wait_full(at);
    start_product_tn<Elem>(dq, shared_.dscores[at.stage], 0, shared_.k[key_at_.stage], slab_of(index_));
  }

  __forceinline__ void give_dq(float (&dq)[32]) {
    shared_.dscore_ring.empty[dscores_at_.previous().stage].arrive_warp();
    giver_.give(shared_.port(index_), dq, ScorePolicy::shared_slope<BY_PRODUCT>(p_.problem.forward.rules));
  }

  Shared& shared_;
  const Params& p_;
  const int index_;
  Cursor<KEY_STAGES> key_at_;
  Cursor<STAGES> at_;
  Cursor<DSCORE_STAGES> dscores_at_;
  SumGiver<Elem> giver_;
};

extern "C" __global__ void __launch_bounds__(128 * (1 + CONSUMERS), 1)
    attention_backward_one_pass(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_map(p.k.map), prefetch_map(p.v.map), prefetch_map(p.q.map), prefetch_map(p.diff.map);
    shared.tiles.init(3 + CONSUMER_WARPS);
    shared.key_ring.init(1, CONSUMER_WARPS);
    shared.query_ring.init(1 + 32, 32 * CONSUMER_WARPS);  // each lane that reads terms arrives by itself
    shared.dscore_ring.init(CONSUMER_WARPS, 4 * SLABS);
    for (SumSignals& signals : shared.signals) signals.init();
    shared.nearly_loaded.init(1);
    publish_barrier_init();
  }
  __syncthreads();
  wait_for_terms(p.problem);

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) {
      schedule_and_load_keys(shared, p);
    } else if (warp == 1) {
      with_needed_care(p.problem, [&](auto care) { load_queries<decltype(care)::IS_SET>(shared, p); });
    } else {
      pass_on_sums(shared, p, warp - 2);
    }
  } else {
    grow_registers<232>();
    with_needed_care(p.problem, [&](auto care) {
      Consumer<decltype(care)::IS_SET> consumer(shared, p, warp / 4 - 1);
      shared.tiles.for_each_in_place([&](const Tile& tile) { consumer.compute(tile); });
    });
  }
}
