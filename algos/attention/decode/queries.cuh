// Brings a block's queries into shared memory, and appends the new tokens.
// Constants: COPIES_QUERIES, which says that the queries are aligned and ready, and that there is nothing to append.
#pragma once
#include "step.cuh"

namespace ok {

using QueryTiles = QueryTile[BLOCK_HEADS];

// Calls visit(own head, index among the block's rows, channel, its address) for every BYTES of the queries.
template <int BYTES, class Visit> __forceinline__ void for_each_query_run(const Step& step, int sequence, Visit visit) {
  constexpr int CHANNELS = BYTES / sizeof(Elem);
  const BlockRows rows{step.window};
  rows.for_each_part<ceil_div(HEAD_SIZE, CHANNELS)>([&](int own_head, int index, int part) {
    const Row row = rows.find(own_head, index);
    const Elem* const query = element<Elem>(step.fresh.q.tokens, sequence, row.query, row.head);
    visit(own_head, index, part * CHANNELS,
          query + part * CHANNELS * (COPIES_QUERIES ? 1 : step.fresh.q.tokens.stride[3]));
  });
}

__forceinline__ void prefetch_queries(const Step& step, int sequence) {
  for_each_query_run<64>(step, sequence, [](int, int, int, const Elem* from) {
    prefetch_line(reinterpret_cast<unsigned long long>(from));
  });
}

// The new tokens that lie in the piece are read back like any others. Blocks that differ only in their rows write the
// same bytes. They go to the last threads and the queries to the first, so that different warps wait for them.
__forceinline__ void append_to_piece(const Step& step, const Piece& piece) {
  // With scales, a key takes one whole warp and a value another.
  constexpr int PARTS = HAS_SCALES ? 64 : KEY_PARTS + VALUE_PARTS;
  const CacheWindow& window = step.window;
  const int first_new = find_seen(window, piece.length).count() - window.appended;
  const int begin = max(piece.first_tile * TILE_TOKENS - first_new, 0);
  const int end = min(piece.end_tile * TILE_TOKENS - first_new, window.appended);
#pragma unroll 1
  for (int item = THREADS - 1 - threadIdx.x; item < max(end - begin, 0) * BLOCK_HEADS * PARTS; item += THREADS) {
    const int index = begin + item / PARTS / BLOCK_HEADS, head = BlockRows::kv_head(item / PARTS % BLOCK_HEADS);
    const int position = piece.length - window.appended + index;
    const NewToken token = place_token(step.positions, piece.sequence, index, position);
    if constexpr (HAS_SCALES) {
      append_head(window.cache, step.scales, step.fresh, piece.sequence, position, token, head, item % PARTS < 32,
                  step.state);
    } else {
      append_part(window.cache, step.fresh, piece.sequence, position, token, head, item % PARTS, step.state);
    }
  }
}

// The queries are there after the thread's open group of copies, and then a barrier.
__forceinline__ void take_new_tokens(QueryTiles& tiles, const Step& step, const Piece& piece) {
  if constexpr (COPIES_QUERIES) {
    for_each_query_run<16>(step, piece.sequence, [&](int own_head, int index, int channel, const Elem* from) {
      copy_async(&tiles[own_head].rows[index][channel], from, true);
    });
  } else {
    const BlockRows rows{step.window};
    rows.for_each_part<KEY_PARTS>([&](int own_head, int index, int part) {
      const Row row = rows.find(own_head, index);
      const int position = rotary_position(piece.length, step.window.queries, row.query);
      const NewToken token = place_token(step.positions, piece.sequence, row.query, position);
      if (is_lost(token) && piece.length >= 0) report(step.state, BAD_POSITION, piece.sequence);
      bias_and_rotate<HEAD_SIZE>(step.fresh.q, step.fresh.rotary, token, row.head, part, [&](int channel, float x) {
        tiles[own_head].rows[index][channel] = from_float<Elem>(x);
      });
    });
    append_to_piece(step, piece);
  }
}

}  // namespace ok
