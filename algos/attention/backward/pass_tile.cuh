// What the tiles of mma.cuh and wgmma.cuh have in common. Constants: KEY_ROWS.
#pragma once
#include "../shared/block_mask.cuh"
#include "problem.cuh"

namespace ok {

struct PassTile {
  int batch;
  int head;
  int part;
  int first_query_head;
  int first_row;
};

__forceinline__ const Sequences& row_side(const AttnProblem& forward) {
  return KEY_ROWS ? forward.keys : forward.queries;
}

// The first row that a block mask gives the tile, in a sequence with these `rows`.
__forceinline__ int reordered_first_row(const AttnProblem& forward, const PassTile& tile, const Sequence& rows) {
  const int first = first_tile(forward.rules.lists, row_side(forward), tile.batch, tile.first_query_head, rows.start);
  return reordered(forward.rules.lists, first, tile.first_row, rows.length);
}

}  // namespace ok
