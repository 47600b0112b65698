// Merges the parts of split tiles within their launch, in a fixed order, once every block has computed its own. The
// blocks share out the tiles' rows, half a warp a row. Where a block has few rows, several crews each merge a run of
// the parts first.
#pragma once
#include <oprkit/pipeline.cuh>
#include "../shared/partials.cuh"
#include "block_counters.cuh"

namespace ok {

constexpr int MERGING_THREADS = 256, ROW_LANES = 16, CREWS = MERGING_THREADS / ROW_LANES;

using RowPiece = Partial<ceil_div(QUADS, ROW_LANES)>;

template <class Visit> __forceinline__ void for_each_own_quad(Visit visit) {
#pragma unroll
  for (int i = 0; i * ROW_LANES < QUADS; ++i) {
    if (const int quad = i * ROW_LANES + threadIdx.x % ROW_LANES; quad < QUADS) visit(i, quad);
  }
}

__forceinline__ RowPiece load_piece(const float2* softmaxes, const float* contexts, long long at) {
  RowPiece piece{{}, __ldcg(softmaxes + at)};
  for_each_own_quad([&](int i, int quad) {
    piece.context[i] = __ldcg(reinterpret_cast<const float4*>(contexts) + at * QUADS + quad);
  });
  return piece;
}

// Leaves the first crew with all their pieces, which are `apart` in shared memory. Each crew merges some of the quads.
__forceinline__ void join_crews(RowPiece& own, RowPiece* pieces, int apart, int crew, int crews, int barrier) {
  pieces[crew * apart] = own;
  named_barrier_sync<MERGING_THREADS>(barrier);
#pragma unroll 1
  for (int i = crew; i * ROW_LANES < QUADS; i += crews) {
    const auto load = [&](int other) {
      return Partial<>{{pieces[other * apart].context[i]}, pieces[other * apart].softmax};
    };
    const Partial<> joined = merge_partials<4>(crews, load);
    pieces->context[i] = joined.context[0], own.softmax = joined.softmax;
  }
  __syncwarp();
  named_barrier_sync<MERGING_THREADS>(barrier);
  if (crew == 0) for_each_own_quad([&](int i, int) { own.context[i] = pieces->context[i]; });
}

// By MERGING_THREADS threads, which have the named `barrier` and a piece each of `exchange`. The bits do not depend on
// how many blocks take part. `find_tile(index)` has `rows()` and `parts()`, can `merge(row, first part, count)`, and
// `write(row, piece)`.
template <bool HAS_CREWS, class FindTile>
__forceinline__ void merge_jointly(const MergeShare& share, int thread, RowPiece* exchange, int barrier,
                                   FindTile find_tile) {
  const int tiles = share.tiles, slices = max(int(gridDim.x) / max(tiles, 1), 1), half_warp = thread / ROW_LANES;
#pragma unroll 1
  for (int item = share.block; item < tiles * slices; item += share.blocks) {
    const int slice = item / tiles;
    const auto tile = find_tile(item - slice * tiles);
    const int log_abreast = HAS_CREWS ? min(32 - __clz(ceil_div(tile.rows(), slices) - 1), 4) : 4,
              abreast = 1 << log_abreast;
    static_assert(CREWS == 1 << 4);
    const int crews = CREWS >> log_abreast, crew = half_warp >> log_abreast,
              run = tile.parts() + crews - 1 >> 4 - log_abreast;
#pragma unroll 1
    for (int first = slice * abreast; first < tile.rows(); first += slices * abreast) {
      const int row = first + (half_warp & abreast - 1);
      RowPiece whole = tile.merge(row, crew * run, row < tile.rows() ? min(tile.parts() - crew * run, run) : 0);
      __syncwarp();
      if (crews > 1) {
        join_crews(whole, exchange + (thread & abreast * ROW_LANES - 1), abreast * ROW_LANES, crew, crews, barrier);
      }
      if (crew == 0 && row < tile.rows()) tile.write(row, whole);
      __syncwarp();
    }
  }
}

}  // namespace ok
