// The tile of a block that has just one, where every sequence has equally many. TileScheduler's divisions would delay
// each.
#pragma once
#include <oprkit/divisor.cuh>
#include "sequences.cuh"

namespace ok {

// Tiles run longest first, within sections of equally many heads. The last section may have heads that do not exist.
struct DenseOrder {
  Divisor section_tiles;
  Divisor section_heads;
  Divisor heads;  // of a sequence
  int tiles;      // of a head. 0 if the order does not apply
};

template <int ROWS, bool LAST_FIRST> __forceinline__ TilePlace place_of_block(const DenseOrder& order, int sequences) {
  const auto [section, within] = divide(blockIdx.x, order.section_tiles);
  const auto [turn, own] = divide(within, order.section_heads);
  const auto [batch, head] = divide(section * order.section_heads.value + own, order.heads);
  return {batch < sequences ? batch : -1, head, (LAST_FIRST ? order.tiles - 1 - turn : turn) * ROWS};
}

}  // namespace ok
