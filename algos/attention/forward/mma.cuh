// Attention on mma.sync, for sm_80 and later, with every feature. A block takes BLOCK_ROWS queries of one head.
// Constants: those of mma_tiles.cuh, KeyElem, ValueElem, BLOCK_COLUMNS, PAGED, SHARED_BYTES, KEY_SCALES, VALUE_SCALES.
#include "../shared/cache_scales.cuh"
#include "../shared/mma_tiles.cuh"
#include "online_softmax.cuh"

using namespace ok;

struct Params {
  AttnProblem problem;
  PageTable page_table;
  StreamState state;
  CacheScales scales;
  float value_unit;  // the dtype's scale, where tokens have their own too
};

struct Shared {
  PaddedTile<Elem, BLOCK_ROWS, HEAD_SIZE> q;
  PaddedTile<Elem, BLOCK_COLUMNS, HEAD_SIZE> k;
  PaddedTile<Elem, BLOCK_COLUMNS, VALUE_SIZE> v;
  SlicedProduct<BLOCK_COLUMNS> scores;
  float key_scales[BLOCK_COLUMNS];  // they multiply the products, which rounds nothing
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 256 / BLOCK_THREADS) attention_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const AttnProblem& problem = p.problem;
  tend_to_batch(problem, p.state, thread_in_grid(), threads_in_grid());

  // Blocks run from the last queries to the first, because under a causal mask those take longest.
  const TilePlace place = find_tile<BLOCK_ROWS>(problem.queries, problem.heads, gridDim.x - 1 - blockIdx.x);
  const int batch = place.batch, head = place.head, first_query = place.first_row;
  if (batch < 0) return;
  const Sequence queries = find_sequence(problem.queries, batch), keys = find_sequence(problem.keys, batch);
  if (first_query >= rows_to_write(problem.queries, queries.length)) return;
  const ScorePolicy policy(problem.rules, batch, head, queries.length, keys.length);
  const KeyRange seen = policy.keys_seen_by(first_query, first_query + BLOCK_ROWS - 1);
  if (!queries.valid || !keys.valid || (PAGED && finds_bad_page(p.page_table, batch, seen.begin, seen.end, p.state))) {
    const int first = first_query + warp_first_row(), end = min(first + 16, rows_to_write(problem.queries, queries.length));
    return spoil_rows(problem, batch, head, queries.start + first, queries.start + end);
  }
  using Blocks = VisitedBlocks<BLOCK_COLUMNS, DROPOUT ? DROPOUT_BLOCK : 1>;
  const Blocks blocks = find_blocks<Blocks>(problem.rules, problem.queries, batch, head, queries, first_query, seen);

  // Keys outside `seen` load as zeros: their slots may hold NaN, and 0 * NaN would reach the output.
  const int kv_head = head / problem.group_size;
  const auto is_unseen = [&](int key) { return key >= seen.end || ((DROPOUT || HAS_BLOCK_MASK) && key < seen.begin); };
  const auto find_key = [&](int key) {
    return PAGED ? find_paged_token(p.page_table, batch, key, StreamState{}) : TokenPlace{batch, keys.start + key, true};
  };
  const auto load_tile = [&](auto& tile, const TensorRef& tensor, auto stored, int first_key, auto... row_scale) {
    using Stored = decltype(stored);
    const auto row_address = [&](int row) -> const Stored* {
      const int key = first_key + row;
      if (is_unseen(key)) return nullptr;
      const TokenPlace token = find_key(key);
      return token.valid ? element<Stored>(tensor, token.outer, token.row, kv_head) : nullptr;
    };
    tile.template load<Stored>(row_address, row_scale...);
  };
  const auto scale_of = [&](const TensorRef& scales, int first_key, int row) {
    const int key = first_key + row;
    if (is_unseen(key)) return 1.f;
    const TokenPlace token = find_key(key);
    return token.valid ? read_scale(scales, token.outer, token.row, kv_head, batch, p.state) : 1.f;
  };
  const auto load_keys = [&](int at) {
    const int first_key = blocks.at(at, problem.rules).first_key;
    load_tile(shared.k, problem.k, KeyElem{}, first_key);
    if (KEY_SCALES != UNSCALED && threadIdx.x < BLOCK_COLUMNS) shared.key_scales[threadIdx.x] = scale_of(p.scales.k, first_key, threadIdx.x);
  };
  // Values with a scale each become real values, which unlike scaled weights are sure to be within Elem's range.
  const auto load_values = [&](int first_key) {
    if constexpr (VALUE_SCALES == BY_TOKEN) {
      load_tile(shared.v, problem.v, ValueElem{}, first_key, [&](int row) { return scale_of(p.scales.v, first_key, row) * p.value_unit; });
    } else {
      load_tile(shared.v, problem.v, ValueElem{}, first_key);
    }
  };
  shared.q.load(problem.q, batch, head, queries, first_query);
  if (!HAS_BLOCK_MASK || !blocks.is_empty()) load_keys(blocks.first);

  const Strip strip{head, first_query + warp_first_row()};
  OnlineSoftmax softmax(problem, batch, strip, queries.length, keys.length);
  float context[slice_of(VALUE_SIZE) / 2] = {};

  // V loads while the scores are computed, and the next K while they are used.
  for (int at = blocks.first; at < blocks.end; at = blocks.next(at)) {
    const auto block = blocks.at(at, problem.rules);
    wait_for_copies();
    __syncthreads();
    load_values(block.first_key);
    float scores[BLOCK_COLUMNS / 2] = {};
    shared.scores.find(scores, shared.q, shared.k);
    if constexpr (KEY_SCALES != UNSCALED) {
#pragma unroll
      for (int e = 0; e < BLOCK_COLUMNS / 2; ++e) scores[e] *= shared.key_scales[own_first_column() + column_of(e)];
    }

    wait_for_copies();
    __syncthreads();
    if (blocks.next(at) < blocks.end) load_keys(blocks.next(at));
    float rescale[2];
    LeftOperand<Elem, BLOCK_COLUMNS> weights;
    softmax.apply_rules(scores, softmax.load_terms(problem.rules, block), problem.rules, block);
    softmax.absorb(scores, weights, rescale, problem.rules);
    softmax.drop(weights, problem.dropout, block.first_key);
    scale_rows(context, rescale);
    add_product_nn(context, weights, shared.v);
  }
  wait_for_copies();

  float factors[2];
  softmax.finish(factors, problem, batch, strip, queries.start, queries.length);
  if (VALUE_SCALES == BY_HEAD && !blocks.is_empty()) {
    const float scale = read_scale(p.scales.v, 0, 0, kv_head, batch, p.state);
    factors[0] *= scale, factors[1] *= scale;
  }
  scale_rows(context, factors);
  store_rows<Elem, VALUE_SIZE>(problem.out, context, place, problem.queries, queries);
}
