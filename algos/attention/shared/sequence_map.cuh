// TMA copies whose bounds follow each sequence: loads get zeros in place of padding or of the next sequence, and
// stores leave the next sequence alone. sequence_map.py explains the map.
#pragma once
#include <oprkit/tma.cuh>

namespace ok {

struct SequenceMap {
  TensorMap map;
  int batch_step;  // along the map's offset axis; 0 when packed
  int row_step;
  int head_step;
};

// Where row `row` of a sequence is, for one head.
__forceinline__ BoxCorner find_corner(const SequenceMap& tensor, int batch, int head, int start, int length, int row) {
  constexpr int ROWS = 1 << 30;
  return {ROWS - length + row, batch * tensor.batch_step + (start + length) * tensor.row_step + head * tensor.head_step,
          ROWS};
}

}  // namespace ok
