// Picking the first tile takes microseconds, in which DRAM would be idle. So in a decoding step, the warps that have
// nothing to compute yet guess its first keys, as if all sequences were equally long, and bring them into L2.
// Constants: BLOCK_KEYS, PAGING.
#pragma once
#include <oprkit/divisor.cuh>
#include "problem.cuh"
#include "wgmma_pages.cuh"

namespace ok {

struct HeadStart {
  int keys;       // that an SM fetches; 0 for no head start
  Divisor parts;  // a tile
  Divisor kv_heads;
};

// A thread takes a key. Blocks of keys run last to first.
__forceinline__ void prefetch_first_keys(const HeadStart& start, const AttnProblem& problem, const PageTable& table,
                                         int thread) {
  if (thread >= start.keys) return;
  const auto [tile, part] = divide(blockIdx.x, start.parts);
  const auto [sequence, head] = divide(tile, start.kv_heads);
  if (sequence >= problem.keys.batch) return;
  const Sequence keys = find_sequence(problem.keys, sequence);
  const int blocks = divide(ceil_div(keys.length, BLOCK_KEYS) * (part + 1), start.parts).whole;
  const int key = min(blocks * BLOCK_KEYS, keys.length) - 1 - thread;
  if (key < 0) return;
  const TokenPlace token = PAGING == UNPAGED ? TokenPlace{sequence, keys.start + key, true}
                                             : find_paged_token(table, sequence, key, StreamState{});
  if (!token.valid) return;
  const auto prefetch = [&, head = head](const TensorRef& tensor, int size) {
    const auto row = reinterpret_cast<unsigned long long>(element<Elem>(tensor, token.outer, token.row, head));
#pragma unroll
    for (int byte = 0; byte < size * bytes_of<Elem>; byte += 64) prefetch_line(row + byte);
  };
  prefetch(problem.k, HEAD_SIZE), prefetch(problem.v, VALUE_SIZE);
}

}  // namespace ok
