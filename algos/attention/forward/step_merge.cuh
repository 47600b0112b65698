// The merge of a step's split tiles.
#pragma once
#include "joint_merge.cuh"
#include "step_results.cuh"

namespace ok {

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

struct TileMerge {
  const Step& step;
  SplitTile tile;

  __forceinline__ int rows() const { return tile.rows.count; }
  __forceinline__ int parts() const { return tile.parts; }

  __forceinline__ RowPiece merge(int row, int first, int count) const {
    const Partials& partials = step.splits.partials;
    const auto load = [&](int part) {
      return load_piece(partials.softmaxes, partials.contexts, tile.first_partial + (first + part) * rows() + row);
    };
    return IS_INVARIANT ? fold_in_turn(count, load) : merge_partials<8>(count, load);
  }

  __forceinline__ void write(int row, const RowPiece& whole) const {
    RowTarget target(whole.softmax, 1.f);
    target.finish(step, tile.rows, row, threadIdx.x % ROW_LANES == 0);
    for_each_own_quad([&](int i, int quad) {
      const float4& sums = whole.context[i];
      target.put(4 * quad, {sums.x, sums.y}), target.put(4 * quad + 2, {sums.z, sums.w});
    });
  }
};

__forceinline__ void merge_split_tiles(const Step& step, const MergeShare& share, int thread, RowPiece* exchange,
                                       int barrier) {
  merge_jointly<!IS_INVARIANT>(share, thread, exchange, barrier,
                               [&](int index) { return TileMerge{step, step.splits.tiles[index]}; });
}

}  // namespace ok
