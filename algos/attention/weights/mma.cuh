// Attention's weights on mma.sync. A block takes 64 queries of one head and sweeps the keys twice: for each row's
// largest logit and sum, and then to write. Computing the products again is cheaper than storing them.
// Constants: those of online_softmax.cuh and mma_tiles.cuh, BLOCK_COLUMNS, SHARED_BYTES.
#include "../shared/mma_tiles.cuh"
#include "../forward/online_softmax.cuh"

using namespace ok;

struct Params {
  AttnProblem problem;
  TensorRef weights;
  bool has_whole_words;  // the rows of `weights` are aligned runs of 16-byte words
  StreamState state;
};

struct Shared {
  MmaTile<Elem, BLOCK_ROWS, HEAD_SIZE> q;
  MmaTile<Elem, BLOCK_COLUMNS, HEAD_SIZE> k[2];
  alignas(16) Elem weights[BLOCK_ROWS][BLOCK_COLUMNS + 8];  // padded, to spread rows over the banks
};
static_assert(sizeof(Shared) == SHARED_BYTES && WARP_STRIPS == 1 && SLICES == 1);

// The warp's rows pass through shared memory, so that neighbouring lanes write neighbouring words.
__forceinline__ void store_block(const Params& p, Shared& shared, const TilePlace& place, int first_key,
                                 const float (&weights)[BLOCK_COLUMNS / 2]) {
  auto* const rows = shared.weights + warp_first_row();
#pragma unroll
  for (int e = 0; e < BLOCK_COLUMNS / 2; e += 2) {
    Elem* const pair = &rows[own_row(row_of(e))][own_first_column() + column_of(e)];
    *reinterpret_cast<unsigned*>(pair) = pack_pair<Elem>(weights[e], weights[e + 1]);
  }
  __syncwarp();
  const auto copy = [&](auto word) {
    using Word = decltype(word);
    constexpr int STEP = sizeof(Word) / sizeof(Elem);
#pragma unroll 4
    for (int first = 0; first < 16 * BLOCK_COLUMNS; first += 32 * STEP) {
      const int index = first + threadIdx.x % 32 * STEP, row = index / BLOCK_COLUMNS, column = index % BLOCK_COLUMNS;
      const int query = place.first_row + warp_first_row() + row, key = first_key + column;
      if (query >= p.problem.queries.rows || key >= p.problem.keys.rows) continue;
      Elem* const target = element<Elem>(p.weights, place.batch, place.head, query, key);
      *reinterpret_cast<Word*>(target) = *reinterpret_cast<const Word*>(&rows[row][column]);
    }
  };
  p.has_whole_words ? copy(uint4{}) : copy(Elem{});
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 256 / BLOCK_THREADS)
    attention_weights_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const AttnProblem& problem = p.problem;
  report_bad_lengths(problem.queries, p.state, thread_in_grid(), threads_in_grid());
  report_bad_lengths(problem.keys, p.state, thread_in_grid(), threads_in_grid());

  const TilePlace place = find_tile<BLOCK_ROWS>(problem.queries, problem.heads, blockIdx.x);
  const int batch = place.batch, head = place.head, first_query = place.first_row + warp_first_row();
  const Sequence queries = find_sequence(problem.queries, batch), keys = find_sequence(problem.keys, batch);
  const ScorePolicy policy(problem.rules, batch, head, queries.length, keys.length);
  const KeyRange seen = policy.keys_seen_by(place.first_row, place.first_row + BLOCK_ROWS - 1);
  const auto blocks = KeyBlocks<BLOCK_COLUMNS>::covering(seen);
  shared.q.load(problem.q, batch, head, queries, place.first_row);
  const Strip strip{head, first_query};
  OnlineSoftmax softmax(problem, batch, strip, queries.length, keys.length);

  const auto sweep = [&](auto use) {
    const auto load = [&](int stage, int at) {
      if (at < blocks.end) {
        shared.k[stage].load(problem.k, batch, head / problem.group_size, keys, blocks[at].first_key);
      }
    };
    __syncthreads();
    load(0, blocks.first);
    for (int at = blocks.first, stage = 0; at < blocks.end; at = blocks.next(at), stage ^= 1) {
      wait_for_copies();
      __syncthreads();
      load(stage ^ 1, blocks.next(at));
      Sums<BLOCK_COLUMNS> products = {};
      float rescale[2], (&scores)[BLOCK_COLUMNS / 2] = products[0];
      add_product_nt(products, shared.q, shared.k[stage]);
      softmax.apply_rules(scores, softmax.load_terms(problem.rules, blocks[at]), problem.rules, blocks[at]);
      softmax.absorb(scores, scores, rescale, problem.rules);
      use(scores, blocks[at].first_key);
    }
  };
  sweep([](auto&, int) {});
  float factor[2];
  softmax.finish(factor, problem, batch, strip, queries.start, queries.length);
  // The largest logits no longer change, so now every block comes out on one scale.
  sweep([&](auto& weights, int first_key) {
    softmax.drop(weights, problem.dropout, first_key);
    scale_rows(weights, factor);
    store_block(p, shared, place, first_key, weights);
  });
  wait_for_copies();

  // A bad length leaves no key seen.
  float unseen[BLOCK_COLUMNS / 2];
#pragma unroll
  for (float& weight : unseen) weight = queries.valid && keys.valid ? 0.f : not_a_number();
  for (int first_key = 0; first_key < problem.keys.rows; first_key += BLOCK_COLUMNS) {
    if (!blocks.covers(first_key)) store_block(p, shared, place, first_key, unseen);
  }
}
