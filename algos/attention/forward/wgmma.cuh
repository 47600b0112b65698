// Attention for sm_90a: persistent, warp-specialised, on TMA and wgmma.
//
// The first warpgroup only moves data, a warp a job: one picks tiles and loads Q, one loads K, one V, and one stores
// the output. Each other warpgroup computes four of a tile's strips (packing.cuh), and leaves its result where its Q
// was, or in a record if the tile's keys are split (key_splits.cuh). With one stage of Q, it stores the result by
// itself. The loaders wait for the previous kernel as late as they can, so that the first tile is picked under its end.
// Long problems run at the GPU's power limit. There it gains nothing to share K and V between two SMs by multicast,
// or to cut short the last block's product with V.
// Constants: QUERY_STAGES, SHARED_BYTES, and those of tiles.cuh and wgmma_loop.cuh.
#include <oprkit/early_start.cuh>
#include "../shared/staged_bias.cuh"
#include "../shared/tile_scheduler.cuh"
#include "tiles.cuh"
#include "wgmma_head_start.cuh"
#include "wgmma_loop.cuh"

using namespace ok;

// The next tile is drawn when this many blocks are left to load. Drawn earlier, it might miss an SM that is free
// sooner.
constexpr int BLOCKS_OF_NOTICE = 3;
constexpr int CONSUMER_WARPS = TILE_STRIPS;
constexpr int QUEUED_TILES = 3;  // one is being stored, one computed and one loaded

// In its only buffer, the output would hold up the next tile's Q. So it goes from registers to global memory.
constexpr bool STAGES_OUTPUT = QUERY_STAGES > 1;
constexpr int OUT_STAGES = STAGES_OUTPUT ? QUERY_STAGES : QUEUED_TILES;

static_assert(CONSUMERS >= 2 && CONSUMERS <= 4);

struct Params {
  SequenceMap q;  // where strips' rows are heads, so are the rows of this and of `out`
  SequenceMap k;
  SequenceMap v;
  SequenceMap out;
  AttnProblem problem;
  PageTable page_table;
  Divisor page_size;
  int box_queries;  // a warpgroup's 64, or a strip's 16 if heads are packed
  Packing packing;
  KeySplits splits;
  HeadStart head_start;
  Schedule schedule;
  StreamState state;
  SequenceMap bias;  // its channels are keys
};

using BiasBuffer = BiasTile<BLOCK_QUERIES, BLOCK_KEYS>;

struct Shared {
  SwizzledTile<BLOCK_QUERIES, (KEY_BYTES > VALUE_BYTES ? KEY_BYTES : VALUE_BYTES), SLAB_BYTES> q[QUERY_STAGES];
  KeyBuffer k[STAGES];
  ValueBuffer v[STAGES];
  TileQueue<Tile, QUEUED_TILES> tiles;
  WarpWork work[QUEUED_TILES][CONSUMER_WARPS];
  Ring<QUERY_STAGES> q_rings[CONSUMERS];
  Ring<STAGES> k_ring;
  Ring<STAGES> v_ring;
  Barrier out_ready[CONSUMERS][OUT_STAGES];
  Barrier nearly_loaded;

  __forceinline__ WarpWork* work_of(const Tile& queued) { return work[&queued - tiles.tiles]; }
  template <int N> __forceinline__ void scale_by_key(float (&)[N], int, int) const {}
  __forceinline__ BiasBuffer& bias(int stage) { return reinterpret_cast<BiasBuffer*>(this + 1)[stage]; }
};
static_assert(sizeof(Shared) + STAGES_BIAS * STAGES * sizeof(BiasBuffer) <= SHARED_BYTES);

// A warpgroup's queries or outputs move as one box, or as a box a strip. Each has a lane.
struct QueryBox {
  int consumer;
  int row;
  Strip strip;

  __forceinline__ QueryBox(const Params& p, const WarpWork* work) {
    row = threadIdx.x % 32 * p.box_queries;
    consumer = row / 64;
    strip = work[min(row / STRIP_ROWS, CONSUMER_WARPS - 1)].strip;
  }

  __forceinline__ BoxCorner corner(const SequenceMap& tensor, const Tile& tile, int rows) const {
    if (!narrowed(strip).heads_left) {
      return find_corner(tensor, tile.batch, strip.head, tile.query_start, rows, strip.first_query);
    }
    const bool exists = strip.first_query < rows;
    return find_corner(tensor, tile.batch, tile.query_start + exists * strip.first_query, strip.head,
                       exists * strip.heads_left, 0);
  }
};

__forceinline__ void schedule_and_load_queries(Shared& shared, const Params& p) {
  TilePicker picker(p.problem, p.packing, p.splits);
  const auto pick = [&] { return picker.next(p.schedule, p.state.counters); };
  const auto share_out = [&](const Tile& tile) {
    if (const int warp = threadIdx.x % 32; warp < CONSUMER_WARPS) {
      shared.work_of(tile)[warp] = picker.work_of(tile, warp);
    }
    __syncwarp();
  };
  unsigned loaded = 0;
  shared.tiles.fill(pick, share_out, [&](const Tile& tile) {
    const QueryBox box(p, shared.work_of(tile));
    const BoxCorner from = box.corner(p.q, tile, tile.queries);
    // With one buffer, the load waits for the last tile's scores, and then should not wait for DRAM too.
    if (QUERY_STAGES == 1 && box.consumer < CONSUMERS) {
      for (int byte = 0; byte < KEY_BYTES; byte += SLAB_BYTES) prefetch_box(p.q.map, byte / bytes_of<Elem>, from);
    }
    wait_for_previous_kernel();
    Cursor<QUERY_STAGES> at;
    at.skip(loaded);
#pragma unroll 1
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Ring<QUERY_STAGES>& ring = shared.q_rings[consumer];
      ring.wait_empty(at);
      if (elect_one()) ring.full[at.stage].arrive_expecting(64 * KEY_BYTES);
      __syncwarp();
      if (box.consumer == consumer) {
        shared.q[at.stage].load<Elem, KEY_BYTES>(p.q.map, from, ring.full[at.stage], box.row, FINAL);
      }
      __syncwarp();
    }
    shared.nearly_loaded.wait(loaded++ % 2);
  });
}

// By a whole warp, once the stage is free and before its keys are loaded.
__forceinline__ void load_bias(Shared& shared, const Params& p, const Tile& tile, int first_key, int stage) {
  Barrier& landed = shared.k_ring.full[stage];
  if (elect_one()) landed.expect(sizeof(BiasBuffer));
  __syncwarp();
  const QueryBox box(p, shared.work_of(tile));
  const BoxCorner from = find_corner(p.bias, tile.batch, box.strip.head, 0, tile.queries, box.strip.first_query);
  if (box.consumer < CONSUMERS) shared.bias(stage).fetch(p.bias, from, first_key, landed, box.row);
  __syncwarp();
}

// Blocks run last to first, so that the masked ones come at the start.
template <int SIZE, bool ARE_KEYS, class Buffer>
__forceinline__ void load_key_blocks(Shared& shared, const Params& p, const SequenceMap& tensor, const TensorRef& pool,
                                     Buffer (&buffers)[STAGES], Ring<STAGES>& ring) {
  Cursor<STAGES> at;
  const auto load_tile = [&](const Tile& tile) {
    const int kv_head = tile.first_head / p.problem.group_size;
    const Blocks& blocks = tile.blocks;
    const int notice_block = blocks.next(blocks.first, BLOCKS_OF_NOTICE);
    wait_for_previous_kernel();
    const auto at_cursor = [&](int block) { return blocks.at(block, p.problem.rules); };
    const auto paged = [&](int block) {
      return PagedBlock{p.page_table, tile.batch, kv_head, at_cursor(block).first_key, tile.seen.begin, tile.keys};
    };
    PagedBoxes boxes(p.page_size);
    if (PAGING == BY_BOXES && !HAS_BLOCK_MASK) boxes.start(paged(blocks.last()));
    if (ARE_KEYS && blocks.end <= notice_block) shared.nearly_loaded.arrive_warp();
#pragma unroll 1
    for (int block = blocks.last(); block >= blocks.first; block = blocks.previous(block), at.advance()) {
      if (ARE_KEYS && block == notice_block) shared.nearly_loaded.arrive_warp();
      if (ARE_KEYS) prefetch_bits(p.problem.rules, at_cursor(block));
      const auto wait_free = [&] {
        ring.wait_empty(at);
        if (ARE_KEYS && is_bias_staged(p.problem.rules)) {
          load_bias(shared, p, tile, at_cursor(block).first_key, at.stage);
        }
      };
      if constexpr (PAGING == BY_ROWS) {
        load_by_rows<Elem, SIZE>(buffers[at.stage], pool, paged(block), ring.full[at.stage], wait_free);
      } else if constexpr (PAGING == BY_BOXES) {
        if (HAS_BLOCK_MASK) boxes.start(paged(block));  // it need not be next to the one before
        boxes.load<Elem, SIZE>(buffers[at.stage], tensor, paged(block), ring.full[at.stage], wait_free);
      } else {
        const BoxCorner from =
            find_corner(tensor, tile.batch, kv_head, tile.key_start, tile.keys, at_cursor(block).first_key);
        load_whole_block(buffers[at.stage], tensor, from, ring.full[at.stage], wait_free);
      }
    }
  };
  (ARE_KEYS && STAGES_BIAS) ? shared.tiles.for_each_in_place(load_tile) : shared.tiles.for_each(load_tile);
}

// This warp has time to spare, so it checks a tile's pages while the tile is computed.
__forceinline__ bool is_spoiled(const Tile& tile, const Params& p) {
  if (PAGING == UNPAGED || tile.has_bad_length) return tile.has_bad_length;
  return finds_bad_page(p.page_table, tile.batch, tile.seen.begin, tile.seen.end, p.state);
}

__forceinline__ void store_outputs(Shared& shared, const Params& p) {
  wait_for_previous_kernel();
  tend_to_batch(p.problem, p.state, blockIdx.x * 32 + threadIdx.x % 32, gridDim.x * 32);
  Cursor<OUT_STAGES> at;
  shared.tiles.for_each_in_place([&](const Tile& tile) {
    const bool spoils = is_spoiled(tile, p);
    if (MAY_CUT_FINER && tile.part.record >= 0 && elect_one()) {
      p.splits.headers[tile.part.record] = {tile, tile.part.index, tile.part.count, spoils};
    }
    const int rows = rows_to_write(p.problem.queries, tile.queries);
    const QueryBox box(p, shared.work_of(tile));
    const BoxCorner to = box.corner(p.out, tile, rows);
#pragma unroll 1
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      shared.out_ready[consumer][at.stage].wait(at.parity);
      if (!STAGES_OUTPUT) continue;
      if (box.consumer == consumer && !spoils && !tile.is_split()) {
        shared.q[at.stage].store<Elem, VALUE_BYTES>(p.out.map, to, box.row, FINAL);
        drain_stores();
      }
      __syncwarp();
      shared.q_rings[consumer].empty[at.stage].arrive_warp();
    }
    at.advance();
#pragma unroll 1
    for (int row = threadIdx.x % 32; spoils && row < BLOCK_QUERIES; row += 32) {
      const auto [head, query] = narrowed(shared.work_of(tile)[row / STRIP_ROWS].strip)[row % STRIP_ROWS];
      if (query < rows) fill_row(p.problem, tile.batch, tile.query_start + query, head, head + 1, true);
    }
  });
}

class Consumer : WarpgroupLoop<Shared, 128 * (1 + CONSUMERS)> {
 public:
  __forceinline__ Consumer(Shared& shared, const Params& p, int index)
      : WarpgroupLoop(shared, index), problem_(p.problem), splits_(p.splits) {}

  __forceinline__ void compute(const Tile& tile, const WarpWork& work) {
    const Blocks blocks = work.blocks.as_uniform();
    OnlineSoftmax softmax(problem_, tile.batch, narrowed(work.strip), tile.queries, tile.keys);
    float context[CONTEXT_SUMS] = {}, factors[2];
    const auto finish = [&] {
      if (!STAGES_OUTPUT) shared_.q_rings[index_].release(q_at_);
      if (!tile.is_split()) {
        softmax.finish(factors, problem_, tile.batch, narrowed(work.strip), tile.query_start, tile.queries);
      }
    };

    skip_blocks(tile.blocks.count_after(blocks));
    shared_.q_rings[index_].wait_full(q_at_);
    if (blocks.is_empty()) {
      finish();
    } else {
      const int end_key = uniform(work.end_key);
      if (HOLDS_QUERIES) shared_.q[q_at_.stage].read_rows(queries_, warp_row());
      attend(context, softmax, shared_.q[q_at_.stage], problem_.rules, problem_.dropout, blocks, end_key, finish);
    }
    tile.is_split() ? fill_record(tile, work.strip, softmax, context)
                    : write_output(tile, work.strip, context, factors);
    hand_over(tile);
    skip_blocks(tile.blocks.count_before(blocks));
  }

 private:
  // In shared memory, a warp overwrites only its own rows of Q.
  __forceinline__ void write_output(const Tile& tile, const Strip& strip, float (&context)[CONTEXT_SUMS],
                                    const float (&factors)[2]) {
    unsigned pairs[CONTEXT_SUMS / 2];
    scale_rows(context, factors);
    pack_fragment<Elem>(pairs, context);
    if constexpr (STAGES_OUTPUT) {
      shared_.q[q_at_.stage].write_rows(warp_row(), pairs);
      fence_async_proxy();
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto [head, query] = strip[own_row(row)];
        const bool exists = query < rows_to_write(problem_.queries, tile.queries);
        store_row<VALUE_SIZE>(element<Elem>(problem_.out, tile.batch, tile.query_start + query, head), pairs, row,
                              exists);
      }
    }
  }

  __forceinline__ void fill_record(const Tile& tile, const Strip& strip, const OnlineSoftmax<>& softmax,
                                   const float (&context)[CONTEXT_SUMS]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = strip[own_row(row)].query,
                at = find_record_row(splits_, tile.part.record, warp_row() + own_row(row));
      const float2 summary = softmax.summary(row, problem_.rules, query >= tile.queries);
      if (query >= rows_to_write(problem_.queries, tile.queries)) continue;
      if (threadIdx.x % 4 == 0) splits_.softmaxes[at] = summary;
      float* const own = splits_.contexts + at * VALUE_SIZE + own_first_column();
#pragma unroll
      for (int e = 2 * row; e < sums_a_thread(VALUE_SIZE); e += 4) {
        *reinterpret_cast<float2*>(own + column_of(e)) = {context[e], context[e + 1]};
      }
    }
  }

  __forceinline__ void hand_over(const Tile& tile) {
    __syncwarp();
    shared_.out_ready[index_][STAGES_OUTPUT ? q_at_.stage : &tile - shared_.tiles.tiles].arrive_warp();
    if (STAGES_OUTPUT) q_at_.advance();
  }

  const AttnProblem& problem_;
  const KeySplits& splits_;
  Cursor<QUERY_STAGES> q_at_;
};

extern "C" __global__ void __launch_bounds__(128 * (1 + CONSUMERS), 1)
    attention_wgmma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_map(p.q.map), prefetch_map(p.k.map), prefetch_map(p.v.map), prefetch_map(p.out.map);
    shared.tiles.init(3 + CONSUMER_WARPS);
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      shared.q_rings[consumer].init(1, STAGES_OUTPUT ? 1 : 4);
      for (Barrier& ready : shared.out_ready[consumer]) ready.init(4);
    }
    shared.k_ring.init(PAGING == BY_ROWS ? 32 : 1, CONSUMER_WARPS);
    shared.v_ring.init(PAGING == BY_ROWS ? 32 : 1, CONSUMER_WARPS);
    shared.nearly_loaded.init(1);
    publish_barrier_init();
  }
  __syncthreads();

  if (warp < 4) {
    shrink_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0) {
      schedule_and_load_queries(shared, p);
    } else if (warp == 1) {
      load_key_blocks<HEAD_SIZE, true>(shared, p, p.k, p.problem.k, shared.k, shared.k_ring);
    } else if (warp == 2) {
      load_key_blocks<VALUE_SIZE, false>(shared, p, p.v, p.problem.v, shared.v, shared.v_ring);
    } else {
      store_outputs(shared, p);
    }
  } else {
    grow_registers<CONSUMERS == 2 ? 232 : CONSUMERS == 3 ? 160 : 112>();
    wait_for_previous_kernel();
    if (MAY_CUT_FINER) prefetch_first_keys(p.head_start, p.problem, p.page_table, threadIdx.x - 128);
    Consumer consumer(shared, p, warp / 4 - 1);
    shared.tiles.for_each_in_place([&](const Tile& tile) { consumer.compute(tile, shared.work_of(tile)[warp - 4]); });
  }
}
