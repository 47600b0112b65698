// Attention on mma.sync, for sm_80 and later, with every feature. A block takes 64 queries of one head.
// Constants: KeyElem, ValueElem, BLOCK_KEYS, PAGED, SHARED_BYTES.
#include <oprkit/mma.cuh>
#include "online_softmax.cuh"

using namespace ok;

constexpr int WARPS = 4;
constexpr int BLOCK_QUERIES = 16 * WARPS;
constexpr int KEY_DEPTH = round_up(HEAD_SIZE, 16), VALUE_DEPTH = round_up(VALUE_SIZE, 16);

struct Params {
  AttnProblem problem;
  PageTable page_table;
  StreamState state;
};

template <int ROWS, int WIDTH> struct Tile {
  static constexpr int DEPTH = round_up(WIDTH, 16);
  // The 8 spare columns put the rows of each matrix load in different banks.
  alignas(16) Elem rows[ROWS][DEPTH + 8];

  // Starts filling the tile. Where row_address(row) is null, and past WIDTH, it gets zeros.
  template <class Stored, class RowAddress> __forceinline__ void load(RowAddress row_address) {
#pragma unroll
    for (int row = threadIdx.x / 8; row < ROWS; row += 4 * WARPS) {
      const Stored* const source = row_address(row);
#pragma unroll
      for (int first = 0; first < DEPTH; first += 64) {
        const int column = first + threadIdx.x % 8 * 8;
        if (column < DEPTH) load_eight(&rows[row][column], source + column, source && column < WIDTH);
      }
    }
  }

  static __forceinline__ void load_eight(Elem* target, const Elem* source, bool read) {
    copy_async(target, source, read);
  }

  // int8 and e4m3 convert exactly; their scales are applied to the scores and the output.
  template <class Byte> static __forceinline__ void load_eight(Elem* target, const Byte* source, bool read) {
    struct alignas(8) Eight { Byte at[8]; };
    Eight bytes = {};
    if (read) bytes = *reinterpret_cast<const Eight*>(source);
    const auto pair = [&](int i) { return pack_pair<Elem>(to_float(bytes.at[i]), to_float(bytes.at[i + 1])); };
    *reinterpret_cast<uint4*>(target) = uint4{pair(0), pair(2), pair(4), pair(6)};
  }
};

struct Shared {
  Tile<BLOCK_QUERIES, HEAD_SIZE> q;
  Tile<BLOCK_KEYS, HEAD_SIZE> k;
  Tile<BLOCK_KEYS, VALUE_SIZE> v;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Work {
  int batch;
  int head;
  int first_query;
};

// Blocks run from the last queries to the first, because under a causal mask those take longest.
__forceinline__ Work find_work(const AttnProblem& problem) {
  const Sequences& queries = problem.queries;
  const int index = gridDim.x - 1 - blockIdx.x;
  const int head = index % problem.heads, slot = index / problem.heads;
  if (!queries.packed) {
    const int tiles = ceil_div(queries.rows, BLOCK_QUERIES);
    return {slot / tiles, head, slot % tiles * BLOCK_QUERIES};
  }
  // Sequence b owns the slots from cu_seqlens[b] / BLOCK_QUERIES + b on. That is enough for its tiles, and needs
  // neither a prefix sum nor the longest length.
  const auto first_slot = [&](int b) {
    return min(max(queries.cu_seqlens[b * queries.stride], 0), queries.rows) / BLOCK_QUERIES + b;
  };
  int low = 0, high = queries.batch;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_slot(middle) <= slot ? low : high) = middle;
  }
  return {low, head, queries.batch == 0 ? -1 : (slot - first_slot(low)) * BLOCK_QUERIES};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) attention_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const AttnProblem& problem = p.problem;
  tend_to_batch(problem, p.state, thread_in_grid(), threads_in_grid());

  const auto [batch, head, first_query] = find_work(problem);
  if (first_query < 0) return;
  const Sequence queries = find_sequence(problem.queries, batch), keys = find_sequence(problem.keys, batch);
  if (first_query >= rows_to_write(problem, queries.length)) return;
  const KeyRange seen = band(problem.rules, first_query, first_query + BLOCK_QUERIES - 1, queries.length, keys.length);

  // Keys outside `seen` load as zeros: their slots may hold NaN, and 0 * NaN would reach the output.
  const auto load_keys = [&, batch = batch, kv_head = head / problem.group_size](
                             auto& tile, const TensorRef& tensor, auto stored, int first_key) {
    using Stored = decltype(stored);
    tile.template load<Stored>([&](int row) -> const Stored* {
      const int key = first_key + row;
      if (key >= seen.end) return nullptr;
      const TokenPlace place = PAGED ? find_paged_token(p.page_table, batch, key, p.state)
                                     : TokenPlace{batch, keys.start + key, true};
      return place.valid ? element<Stored>(tensor, place.outer, place.row, kv_head) : nullptr;
    });
  };
  const Elem* const first_q = element<Elem>(problem.q, batch, queries.start + first_query, head);
  shared.q.load<Elem>([&, left = queries.length - first_query](int row) {
    return row < left ? first_q + row * problem.q.stride[1] : nullptr;
  });
  load_keys(shared.k, problem.k, KeyElem{}, seen.begin);

  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16;
  OnlineSoftmax softmax(problem.rules, batch, head, first_query + warp_row, queries.length, keys.length);
  float context[VALUE_DEPTH / 2] = {};

  // V loads while the scores are computed, and the next K while they are used.
  for (int first_key = seen.begin; first_key < seen.end; first_key += BLOCK_KEYS) {
    wait_for_copies();
    __syncthreads();
    load_keys(shared.v, problem.v, ValueElem{}, first_key);

    float scores[BLOCK_KEYS / 2] = {};
#pragma unroll
    for (int channel = 0; channel < KEY_DEPTH; channel += 16) {
      unsigned a[4], b[4];
      load_matrices(a, &shared.q.rows[warp_row + lane % 16][channel + lane / 16 * 8]);
#pragma unroll
      for (int key = 0; key < BLOCK_KEYS; key += 16) {
        load_matrices(b, &shared.k.rows[key + lane / 16 * 8 + lane % 8][channel + lane / 8 % 2 * 8]);
        mma<Elem>(scores + key / 2, a, b[0], b[1]);
        mma<Elem>(scores + key / 2 + 4, a, b[2], b[3]);
      }
    }

    wait_for_copies();
    __syncthreads();
    if (first_key + BLOCK_KEYS < seen.end) load_keys(shared.k, problem.k, KeyElem{}, first_key + BLOCK_KEYS);

    float rescale[2];
    unsigned weights[BLOCK_KEYS / 4];
    softmax.absorb(scores, rescale, problem.rules, first_key);
    pack_fragment(weights, scores);
    scale_rows(context, rescale);
#pragma unroll
    for (int key = 0; key < BLOCK_KEYS; key += 16) {
#pragma unroll
      for (int channel = 0; channel < VALUE_DEPTH; channel += 16) {
        unsigned b[4];
        load_matrices_transposed(b, &shared.v.rows[key + lane % 16][channel + lane / 16 * 8]);
        mma<Elem>(context + channel / 2, weights + key / 4, b[0], b[1]);
        mma<Elem>(context + channel / 2 + 4, weights + key / 4, b[2], b[3]);
      }
    }
  }
  wait_for_copies();

  softmax.finish(context, problem, batch, head, first_query + warp_row, queries.start, queries.length);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = OnlineSoftmax::query_index(first_query + warp_row, row);
    if (query >= rows_to_write(problem, queries.length)) continue;
    unsigned* const out = reinterpret_cast<unsigned*>(element<Elem>(problem.out, batch, queries.start + query, head));
#pragma unroll
    for (int e = 2 * row; e < VALUE_SIZE / 2; e += 4) {
      out[column_of(e) / 2 + lane % 4] = pack_pair<Elem>(context[e], context[e + 1]);
    }
  }
}
