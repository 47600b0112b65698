// Attention on mma.sync, for sm_80 and later, with every feature. A block takes one tile of tiles.cuh. With one stage
// of K and V, V loads while the scores are computed, and the next K while they are used. Each warp's chain of
// instructions is the limit: spreading the copies over a product, 128 keys a block and a third block on the SM gain
// nothing.
// Constants: those of tiles.cuh and mma_tiles.cuh, KeyElem, ValueElem, PAGED, KEY_SCALES, VALUE_SCALES, STAGES,
// SHARED_BYTES.
#include "../shared/cache_scales.cuh"
#include "../shared/dense_order.cuh"
#include "../shared/mma_tiles.cuh"
#include "online_softmax.cuh"
#include "tiles.cuh"

using namespace ok;

struct Params {
  AttnProblem problem;
  PageTable page_table;
  Divisor page_size;
  Divisor group_size;
  Packing packing;
  KeySplits splits;
  DenseOrder order;
  Schedule schedule;  // where that does not apply
  StreamState state;
  CacheScales scales;
  float value_unit;  // the dtype's scale, where tokens have their own too
};

struct Shared {
  MmaTile<Elem, BLOCK_ROWS, HEAD_SIZE> q;
  MmaTile<Elem, BLOCK_KEYS, HEAD_SIZE> k[STAGES];
  MmaTile<Elem, BLOCK_KEYS, VALUE_SIZE> v[STAGES];
  SlicedProduct<BLOCK_KEYS> scores;
  float key_scales[STAGES][BLOCK_KEYS];  // they multiply the products, which rounds nothing
  Tile tile;                             // what lies here needs no register in the main loop
  WarpWork work[TILE_STRIPS];
  int turn;
  bool is_spoiled;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && BLOCK_ROWS == BLOCK_QUERIES);
static_assert(PAGED || (is_same<KeyElem, Elem> && is_same<ValueElem, Elem>));

using Context = Sums<slice_of(VALUE_SIZE)>;

// Keys that the tile does not see load as zeros: their slots may hold NaN, and 0 * NaN would reach the output.
class KeyLoader {
 public:
  __forceinline__ KeyLoader(Shared& shared, const Params& p)
      : shared_(shared),
        p_(p),
        batch_(shared.tile.batch),
        kv_head_(divide(shared.tile.first_head, p.group_size).whole),
        start_(shared.tile.key_start),
        seen_(shared.tile.seen),
        keys_(p.problem.k, batch_, kv_head_, start_, seen_.begin, seen_.end),
        values_(p.problem.v, batch_, kv_head_, start_, seen_.begin, seen_.end) {}

  __forceinline__ void load_keys(int stage, int first_key) const {
    if constexpr (!PAGED) return shared_.k[stage].load(keys_, first_key);
    load_pages<KeyElem>(shared_.k[stage], p_.problem.k, first_key);
    if (KEY_SCALES != UNSCALED && threadIdx.x < BLOCK_KEYS) {
      shared_.key_scales[stage][threadIdx.x] = scale_of(p_.scales.k, first_key + threadIdx.x);
    }
  }

  // Values with a scale each become real values, which unlike scaled weights are sure to be within Elem's range.
  __forceinline__ void load_values(int stage, int first_key) const {
    if constexpr (!PAGED) return shared_.v[stage].load(values_, first_key);
    if constexpr (VALUE_SCALES == BY_TOKEN) {
      load_pages<ValueElem>(shared_.v[stage], p_.problem.v, first_key,
                            [&](int row) { return scale_of(p_.scales.v, first_key + row) * p_.value_unit; });
    } else {
      load_pages<ValueElem>(shared_.v[stage], p_.problem.v, first_key);
    }
  }

  __forceinline__ float scale_of_head() const { return read_scale(p_.scales.v, 0, 0, kv_head_, batch_, p_.state); }

 private:
  // A tile that would meet a bad page is spoiled, and loads nothing.
  __forceinline__ TokenPlace find(int key) const {
    if (key < seen_.begin || key >= seen_.end) return {0, 0, false};
    const auto [entry, row] = divide(key, p_.page_size);
    return {*element<int>(p_.page_table.entries, batch_, entry), row, true};
  }

  __forceinline__ float scale_of(const TensorRef& scales, int key) const {
    const TokenPlace token = find(key);
    return token.valid ? read_scale(scales, token.outer, token.row, kv_head_, batch_, p_.state) : 1.f;
  }

  template <class Stored, class Buffer, class... RowScale>
  __forceinline__ void load_pages(Buffer& buffer, const TensorRef& tensor, int first_key, RowScale... row_scale) const {
    const auto row_address = [&](int row) -> const Stored* {
      const TokenPlace token = find(first_key + row);
      return token.valid ? element<Stored>(tensor, token.outer, token.row, kv_head_) : nullptr;
    };
    buffer.template load<Stored>(row_address, row_scale...);
  }

  Shared& shared_;
  const Params& p_;
  const int batch_, kv_head_, start_;
  const KeyRange seen_;
  const MmaTile<Elem, BLOCK_KEYS, HEAD_SIZE>::Source keys_;  // these two unless PAGED
  const MmaTile<Elem, BLOCK_KEYS, VALUE_SIZE>::Source values_;
};

__forceinline__ const WarpWork& own_work(const Shared& shared, int strip, unsigned thread = threadIdx.x) {
  return shared.work[thread / (32 * SLICES) * WARP_STRIPS + strip];
}

// What the compiler derives from threadIdx, it would keep in registers through the main loop.
__forceinline__ unsigned reread_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

__forceinline__ void load_queries(Shared& shared, const AttnProblem& problem) {
  const Tile& tile = shared.tile;
  for_each_strip([&](int index) {
    const Strip strip = own_work(shared, index).strip;
    const int left = tile.queries - strip.first_query, count = strip.heads_left && left > 0 ? strip.heads_left : left;
    const Elem* const first =
        element<Elem>(problem.q, tile.batch, tile.query_start + min(strip.first_query, tile.queries), strip.head);
    shared.q.load_strip(warp_first_row() + index * STRIP_ROWS, first,
                        strip.heads_left ? problem.q.stride[2] : problem.q.stride[1], count);
  });
}

__forceinline__ void wait_for_block() {
  wait_for_copies();
  __syncthreads();
}

// Past the last block, it loads zeros for keys that no tile has. That costs less than a branch.
__forceinline__ int first_key_at(const Blocks& blocks, int at, const ScoreRules& rules) {
  return at < blocks.end ? blocks.at(at, rules).first_key : 2 * PAST_ALL_QUERIES;
}

__forceinline__ void attend(Context& context, ByStrip<OnlineSoftmax<>>& softmaxes, Shared& shared,
                            const AttnProblem& problem, const KeyLoader& loader) {
  const Blocks blocks = shared.tile.blocks.as_uniform(), own = own_work(shared, 0).blocks.as_uniform();
  int stage = 0;
  const auto load_early = [&](int at) {
    if (STAGES == 1) return loader.load_values(0, blocks.at(at, problem.rules).first_key);
    const int next = first_key_at(blocks, blocks.next(at), problem.rules);
    loader.load_keys(stage ^ 1, next), loader.load_values(stage ^ 1, next);
  };
  const auto wait_and_load_late = [&](int at) {
    if (STAGES == 1) wait_for_block(), loader.load_keys(0, first_key_at(blocks, blocks.next(at), problem.rules));
  };
  const auto only_load = [&](int first, int end) {
#pragma unroll 1
    for (int at = first; at < end; at = blocks.next(at), stage ^= STAGES - 1) {
      wait_for_block(), load_early(at), shared.scores.sit_out(), wait_and_load_late(at);
    }
  };
  only_load(blocks.first, own.first);
#pragma unroll 1
  for (int at = own.first; at < own.end; at = blocks.next(at), stage ^= STAGES - 1) {
    const auto block = blocks.at(at, problem.rules);
    Sums<BLOCK_KEYS> scores = {};
    wait_for_block();
    shared.scores.find(scores, shared.q, shared.k[stage], [&] { load_early(at); });
    for_each_strip([&](int strip) {
#pragma unroll
      for (int e = 0; KEY_SCALES != UNSCALED && e < BLOCK_KEYS / 2; ++e) {
        scores[strip][e] *= shared.key_scales[stage][own_first_column() + column_of(e)];
      }
      OnlineSoftmax<>& softmax = softmaxes[strip];
      float rescale[2];
      softmax.apply_rules(scores[strip], softmax.load_terms(problem.rules, block), problem.rules, block);
      if (softmax.raise_largest(scores[strip], rescale, problem.rules)) scale_rows(context[strip], rescale);
    });

    wait_and_load_late(at);
    LeftOperand<Elem, BLOCK_KEYS> weights;
    for_each_strip([&](int strip) {
      softmaxes[strip].weigh(scores[strip], weights[strip], problem.rules);
      softmaxes[strip].drop(weights[strip], problem.dropout, block.first_key);
    });
    add_product_nn(context, weights, shared.v[stage]);
  }
  only_load(own.end, blocks.end);
}

template <int N>
__forceinline__ void fill_record(const Params& p, const Tile& tile, const Strip& strip, int first_row,
                                 const OnlineSoftmax<>& softmax, const float (&context)[N]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = strip[own_row(row)].query,
              at = find_record_row(p.splits, tile.part.record, first_row + own_row(row));
    const float2 summary = softmax.summary(row, p.problem.rules, query >= tile.queries);
    const bool exists = query < rows_to_write(p.problem.queries, tile.queries);
    if (exists && threadIdx.x % 4 == 0 && own_slice() == 0) p.splits.softmaxes[at] = summary;
    store_slice<VALUE_SIZE>(p.splits.contexts + at * VALUE_SIZE, context, row, exists);
  }
}

template <int N>
__forceinline__ void write_output(const AttnProblem& problem, const Tile& tile, const Strip& strip,
                                  OnlineSoftmax<>& softmax, float (&context)[N]) {
  float factors[2];
  softmax.finish(factors, problem, tile.batch, strip, tile.query_start, tile.queries);
  scale_rows(context, factors);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [head, query] = strip[own_row(row)];
    const bool exists = query < rows_to_write(problem.queries, tile.queries);
    store_slice<VALUE_SIZE>(element<Elem>(problem.out, tile.batch, tile.query_start + query, head), context, row,
                            exists);
  }
}

__forceinline__ void compute_tile(Shared& shared, const Params& p) {
  const AttnProblem& problem = p.problem;
  const Tile& tile = shared.tile;
  const KeyLoader loader(shared, p);
  const int first_key = first_key_at(tile.blocks, tile.blocks.first, problem.rules);
  loader.load_keys(0, first_key);
  if (own_slice() == 0) load_queries(shared, problem);
  if (STAGES == 2) loader.load_values(0, first_key);
  ByStrip<OnlineSoftmax<>> softmaxes([&](int strip) {
    return OnlineSoftmax<>(problem, tile.batch, own_work(shared, strip).strip, tile.queries, tile.keys);
  });
  Context context = {};
  attend(context, softmaxes, shared, problem, loader);
  wait_for_copies();

  const float scale = VALUE_SCALES == BY_HEAD && !tile.blocks.is_empty() ? loader.scale_of_head() : 1.f;
  const unsigned thread = reread_thread();
  for_each_strip([&](int index) {
    const Strip strip = own_work(shared, index, thread).strip;
    if (VALUE_SCALES == BY_HEAD) scale_rows(context[index], {scale, scale});
    if (tile.is_split()) {
      fill_record(p, tile, strip, warp_first_row() + index * STRIP_ROWS, softmaxes[index], context[index]);
    } else {
      write_output(problem, tile, strip, softmaxes[index], context[index]);
    }
  });
}

// The merge does this for a tile that is split.
__forceinline__ void spoil_tile(const Shared& shared, const AttnProblem& problem) {
  const Tile& tile = shared.tile;
  if (threadIdx.x >= BLOCK_ROWS || tile.is_split()) return;
  const auto [head, query] = shared.work[threadIdx.x / STRIP_ROWS].strip[threadIdx.x % STRIP_ROWS];
  if (query < rows_to_write(problem.queries, tile.queries)) {
    fill_row(problem, tile.batch, tile.query_start + query, head, head + 1, true);
  }
}

// By one warp. It starts afresh at each turn, since a picker would take registers from the main loop.
__forceinline__ void pick_tile(Shared& shared, const Params& p) {
  int turn = uniform(threadIdx.x ? 0 : shared.turn++);
  TilePicker picker(p.problem, p.packing, p.splits);
  Tile tile;
  if (p.order.tiles) {
    tile = picker.whole_tile(place_of_block<BLOCK_ROWS, true>(p.order, p.problem.queries.batch));
  } else {
#pragma unroll 1
    do tile = picker.next({p.schedule.heads_a_section, p.schedule.last_heads, false}, nullptr);
    while (turn-- && tile.batch >= 0);
  }
  if (threadIdx.x == 0) shared.tile = tile;
  if (tile.batch < 0) return;
  if (threadIdx.x < TILE_STRIPS) shared.work[threadIdx.x] = picker.work_of(tile, threadIdx.x);
  const bool spoils = tile.has_bad_length ||
                      (PAGED && finds_bad_page(p.page_table, tile.batch, tile.seen.begin, tile.seen.end, p.state));
  if (threadIdx.x) return;
  shared.is_spoiled = spoils;
  if (tile.part.record >= 0) p.splits.headers[tile.part.record] = {tile, tile.part.index, tile.part.count, spoils};
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 256 / BLOCK_THREADS)
    attention_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  tend_to_batch(p.problem, p.state, thread_in_grid(), threads_in_grid());
  if (threadIdx.x == 0) shared.turn = 0;
  // There is a block for every tile, unless bad offsets make sequences overlap. The first also counts the records.
#pragma unroll 1
  while (true) {
    if (threadIdx.x < 32) pick_tile(shared, p);
    __syncthreads();
    if (shared.tile.batch < 0) return;
    shared.is_spoiled ? spoil_tile(shared, p.problem) : compute_tile(shared, p);
    if (!p.problem.queries.packed && !(p.splits.shares && blockIdx.x == 0)) return;
    __syncthreads();
  }
}
