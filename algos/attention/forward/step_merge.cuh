// Merges the parts of a step's split tiles, in a fixed order, once every block has computed its own. The blocks share out
// the tiles' rows, half a warp a row. Where a block has few rows, several crews each merge a run of the parts first.
#pragma once
#include <oprkit/pipeline.cuh>
#include "step_counters.cuh"
#include "step_results.cuh"

namespace ok {

constexpr int MERGING_THREADS = 256, ROW_LANES = 16, CREWS = MERGING_THREADS / ROW_LANES;

using RowPiece = Partial<ceil_div(QUADS, ROW_LANES)>;

template <class Visit> __forceinline__ void for_each_own_quad(Visit visit) {
#pragma unroll
  for (int i = 0; i * ROW_LANES < QUADS; ++i) {
    if (const int quad = i * ROW_LANES + threadIdx.x % ROW_LANES; quad < QUADS) visit(i, quad);
  }
}

__forceinline__ RowPiece load_piece(const Partials& partials, long long at) {
  RowPiece piece{{}, __ldcg(partials.softmaxes + at)};
  for_each_own_quad([&](int i, int quad) {
    piece.context[i] = __ldcg(reinterpret_cast<const float4*>(partials.contexts) + at * QUADS + quad);
  });
  return piece;
}

// As one SM would have.
template <class Load> __forceinline__ RowPiece fold_in_turn(int count, Load load) {
  RowPiece whole = RowPiece::empty();
#pragma unroll 4
  for (int part = 0; part < count; ++part) {
    RowPiece latest = load(part);
    const Fold fold = Fold::onto(latest.softmax, whole.softmax);
    for_each_own_quad([&](int i, int) {
      const float4 a = latest.context[i], b = whole.context[i];
      latest.context[i] = {fold(a.x, b.x), fold(a.y, b.y), fold(a.z, b.z), fold(a.w, b.w)};
    });
    whole = latest;
  }
  return whole;
}

__forceinline__ void write_piece(const Step& step, const RowRun& rows, int row, const RowPiece& whole) {
  RowTarget target(whole.softmax, 1.f);
  target.finish(step, rows, row, threadIdx.x % ROW_LANES == 0);
  for_each_own_quad([&](int i, int quad) {
    const float4& sums = whole.context[i];
    target.put(4 * quad, {sums.x, sums.y}), target.put(4 * quad + 2, {sums.z, sums.w});
  });
}

// By MERGING_THREADS threads, which have the named `barrier` and a piece each of `exchange`. The bits do not depend on how
// many blocks take part.
__forceinline__ void merge_split_tiles(const Step& step, const MergeShare& share, int thread, RowPiece* exchange, int barrier) {
  const int tiles = share.tiles, slices = max(int(gridDim.x) / max(tiles, 1), 1), half_warp = thread / ROW_LANES;
#pragma unroll 1
  for (int item = share.block; item < tiles * slices; item += share.blocks) {
    const int slice = item / tiles;
    const SplitTile tile = step.splits.tiles[item - slice * tiles];
    const int log_abreast = IS_INVARIANT ? 4 : min(32 - __clz(ceil_div(tile.rows.count, slices) - 1), 4),
              abreast = 1 << log_abreast;
    static_assert(CREWS == 1 << 4);
    const int crews = CREWS >> log_abreast, crew = half_warp >> log_abreast, run = tile.parts + crews - 1 >> 4 - log_abreast;
#pragma unroll 1
    for (int first = slice * abreast; first < tile.rows.count; first += slices * abreast) {
      const int row = first + (half_warp & abreast - 1);
      const int parts = row < tile.rows.count ? min(tile.parts - crew * run, run) : 0;
      const auto load = [&](int part) {
        return load_piece(step.splits.partials, tile.first_partial + (crew * run + part) * tile.rows.count + row);
      };
      RowPiece whole = IS_INVARIANT ? fold_in_turn(parts, load) : merge_partials<8>(parts, load);
      __syncwarp();
      if (crews > 1) {
        exchange[thread] = whole;
        named_barrier_sync<MERGING_THREADS>(barrier);
        if (crew == 0) {
          whole = merge_partials<4>(crews, [&](int other) { return exchange[other * abreast * ROW_LANES + thread]; });
        }
        __syncwarp();
        named_barrier_sync<MERGING_THREADS>(barrier);
      }
      if (crew == 0 && row < tile.rows.count) write_piece(step, tile.rows, row, whole);
      __syncwarp();
    }
  }
}

}  // namespace ok
