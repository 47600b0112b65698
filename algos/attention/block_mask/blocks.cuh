// Builds the block mask of ../shared/block_mask.cuh, by looking at every score that the band shows. In order:
// `block_mask_reset` if slots are drawn, `block_mask_classify`, `block_mask_list` and `block_mask_order`.
#include <oprkit/early_start.cuh>
#include "../shared/block_mask.cuh"

using namespace ok;

struct Params {
  ScoreRules rules;    // its lists are those of the queries
  BlockLists of_keys;  // null if unwanted
  Sequences queries;
  Sequences keys;
  int heads;        // that have lists of their own
  int query_tiles;  // of one head
  int key_tiles;
  int* slots_drawn;  // null if every block has a slot of its own
};

// One sequence and head, seen from its queries or from its keys.
struct Side {
  const BlockLists& lists;
  int first;  // tile
  int rows;
  int columns;

  __forceinline__ Side(const Params& p, bool of_keys, int batch, int head)
      : lists(of_keys ? p.of_keys : p.rules.lists) {
    const Sequences& all = of_keys ? p.keys : p.queries;
    const Sequence own = find_sequence(all, batch);
    first = first_tile(lists, all, batch, head, own.start);
    rows = own.length, columns = find_sequence(of_keys ? p.queries : p.keys, batch).length;
  }

  __forceinline__ int2* entries(int tile) const {
    return reinterpret_cast<int2*>(lists.entries) + (first + tile) * lists.capacity;
  }
};

__forceinline__ void store_bits(const BlockLists& lists, int slot, int row, const unsigned (&words)[WORDS_A_ROW]) {
  reinterpret_cast<uint4*>(lists.bits)[size_t(slot) * MASK_SIDE + row] = {words[0], words[1], words[2], words[3]};
}

// Warp w has the 32 queries of word w, a lane each. For a while the lanes take a key each, so that they read side by
// side and what depends only on a key is found once.
__forceinline__ void apply_masks(unsigned (&words)[WORDS_A_ROW], const ScoreRules& rules, const ScorePolicy& policy,
                                 int first_query, int queries, int first_key, int keys) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned shown[WORDS_A_ROW] = {};
#pragma unroll 8
  for (int bit = 0; bit < 32; ++bit) {
    const int index = min(first_query + column_of_bit(warp, bit), queries - 1);
    const Query query = policy.query_seeing({}, index, index);
#pragma unroll
    for (int word = 0; word < WORDS_A_ROW; ++word) {
      const unsigned votes =
          __ballot_sync(WHOLE_WARP, masks_show(rules, query, min(first_key + column_of_bit(word, lane), keys - 1)));
      if (lane == bit) shown[word] = votes;
    }
  }
#pragma unroll
  for (int word = 0; word < WORDS_A_ROW; ++word) words[word] &= shown[word];
}

// The same bits with keys for rows. A warp has one word of each.
__forceinline__ void store_turned_bits(const BlockLists& lists, int slot, const unsigned (&words)[WORDS_A_ROW]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int word = 0; word < WORDS_A_ROW; ++word) {
    unsigned own = 0;
#pragma unroll 8
    for (int bit = 0; bit < 32; ++bit) {
      const unsigned votes = __ballot_sync(WHOLE_WARP, words[word] >> bit & 1);
      if (lane == bit) own = votes;
    }
    lists.bits[size_t(slot) * WORDS_A_SLOT + column_of_bit(word, lane) * WORDS_A_ROW + warp] = own;
  }
}

// By a whole block. Which blocks get the slots varies, and changes no result.
__forceinline__ int take_slot(const Params& p, int own) {
  if (!p.slots_drawn) return own;
  __shared__ int drawn;
  if (threadIdx.x == 0) drawn = atomicAdd(p.slots_drawn, 1);
  __syncthreads();
  return drawn < p.rules.lists.slots ? drawn : BLOCK_WITHOUT_BITS;
}

extern "C" __global__ void block_mask_reset(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  *p.slots_drawn = 0;
}

// A block of threads takes a tile of queries, and every gridDim.y-th block of keys. Each gets an entry in both lists.
extern "C" __global__ void __launch_bounds__(MASK_SIDE) block_mask_classify(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const auto [batch, head, first_query] = find_tile<MASK_SIDE>(p.queries, p.heads, blockIdx.x);
  if (batch < 0) return;
  const Side of_queries(p, false, batch, head), of_keys(p, true, batch, head);
  const int queries = of_queries.rows, keys = of_queries.columns, tile = first_query / MASK_SIDE;
  if (first_query >= queries) return;
  const int row = column_of_bit(threadIdx.x / 32, threadIdx.x % 32);
  const bool is_real = first_query + row < queries;
  const ScorePolicy policy(p.rules, batch, head, queries, keys);
  const KeyRange visible = policy.query(first_query + row).visible;

  for (int block = blockIdx.y; block * MASK_SIDE < keys; block += gridDim.y) {
    const int first_key = block * MASK_SIDE;
    unsigned words[WORDS_A_ROW];
#pragma unroll
    for (int word = 0; word < WORDS_A_ROW; ++word) {
      words[word] = bits_of_span(word, visible.begin - first_key, visible.end - first_key);
    }
    const auto shows_any = [&] { return __syncthreads_or(words[0] | words[1] | words[2] | words[3]); };
    bool is_shown = shows_any();
    if ((HAS_MASK_MOD || LISTS_BIAS) && is_shown) {
      apply_masks(words, p.rules, policy, first_query, queries, first_key, keys);
      is_shown = shows_any();
    }
    int slot = HIDDEN_BLOCK;
    if (is_shown) {
      unsigned hidden = 0;
#pragma unroll
      for (int word = 0; word < WORDS_A_ROW; ++word) hidden |= words[word] ^ bits_of_span(word, 0, keys - first_key);
      const int own_slot = (of_queries.first + tile) * of_queries.lists.capacity + block;
      slot = __syncthreads_or(is_real && hidden) ? take_slot(p, own_slot) : FULL_BLOCK;
    }
    if (slot >= 0) store_bits(of_queries.lists, slot, row, words);
    if (slot >= 0 && p.of_keys.entries) store_turned_bits(p.of_keys, slot, words);
    if (threadIdx.x == 0) of_queries.entries(tile)[block] = {block, slot};
    if (threadIdx.x == 0 && p.of_keys.entries) of_keys.entries(block)[tile] = {tile, slot};
  }
}

// A warp closes the gaps that hidden blocks leave in one list. blockIdx.y is 1 for the keys.
extern "C" __global__ void block_mask_list(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const bool of_keys = blockIdx.y;
  const int index = thread_in_grid() / 32, lane = threadIdx.x % 32;
  if (index >= p.heads * (of_keys ? p.key_tiles : p.query_tiles)) return;
  const TilePlace place = find_tile<MASK_SIDE>(of_keys ? p.keys : p.queries, p.heads, index);
  if (place.batch < 0) return;
  const Side side(p, of_keys, place.batch, place.head);
  if (place.first_row >= side.rows) return;
  int2* const entries = side.entries(place.first_row / MASK_SIDE);
  int count = 0;
  for (int first = 0; first * MASK_SIDE < side.columns; first += 32) {
    const int2 entry = first + lane < ceil_div(side.columns, MASK_SIDE) ? entries[first + lane] : int2{0, HIDDEN_BLOCK};
    const unsigned shown = __ballot_sync(WHOLE_WARP, entry.y != HIDDEN_BLOCK);
    __syncwarp();
    if (entry.y != HIDDEN_BLOCK) entries[count + __popc(shown & (1u << lane) - 1)] = entry;
    count += __popc(shown);
  }
  if (lane == 0) side.lists.counts[side.first + place.first_row / MASK_SIDE] = count;
}

// A block of threads ranks the tiles of one sequence and head. Kernels take tiles of queries from the last to the
// first, and tiles of keys from the first to the last.
extern "C" __global__ void block_mask_order(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const bool of_keys = blockIdx.y;
  const Side side(p, of_keys, blockIdx.x / p.heads, blockIdx.x % p.heads);
  const int tiles = ceil_div(side.rows, MASK_SIDE), sign = of_keys ? -1 : 1;
  const int* const counts = side.lists.counts + side.first;
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
    const int own = sign * counts[tile];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < tiles; ++other) rank += sign * counts[other] < own + (other < tile);
    side.lists.order[side.first + rank] = tile;
  }
}
