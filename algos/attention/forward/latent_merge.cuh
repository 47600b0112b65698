// The merge of the units that latent_pieces.cuh cut, in the order of their keys.
#pragma once
#include "joint_merge.cuh"
#include "latent_pieces.cuh"

namespace ok {

struct CutMerge {
  const AttnProblem& problem;
  const Division& division;
  const Records& records;
  const TensorRef& max_logits;
  CutUnit cut;

  __forceinline__ int rows() const { return cut.rows; }
  __forceinline__ int parts() const { return cut.pieces; }

  __forceinline__ RowPiece merge(int row, int first, int count) const {
    return merge_partials<(QUADS > 64 ? 3 : 6)>(count, [&](int piece) {
      return load_piece(records.softmaxes, records.contexts,
                        (2 * (cut.team + first + piece) + !(first + piece)) * records.rows + row);
    });
  }

  __forceinline__ void write(int row, const RowPiece& whole) const {
    const auto [head, query] = find_row(problem, division, cut.kv_head, cut.first_row + row);
    if (query == PAST_ALL_QUERIES) return;
    const Normalizer result = normalize(whole.softmax.x, whole.softmax.y, sink_logit(problem.rules.sinks, head));
    uint2* const target =
        reinterpret_cast<uint2*>(element<Elem>(problem.out, cut.batch, cut.query_start + query, head));
    for_each_own_quad([&](int i, int quad) {
      const auto pair = [&](float low, float high) {
        return pack_pair<Elem>(low * result.factor, high * result.factor);
      };
      target[quad] = {pair(whole.context[i].x, whole.context[i].y), pair(whole.context[i].z, whole.context[i].w)};
    });
    if (threadIdx.x % ROW_LANES == 0) {
      write_statistics(problem, max_logits, cut.batch, head, cut.query_start + query, whole.softmax, result.lse);
    }
  }
};

// After MERGING_THREADS threads have learnt their share. `exchange` is shared memory that the pieces no longer need.
template <class Params>
__forceinline__ void merge_cut_units(const Params& p, const MergeShare& share, void* exchange, int barrier) {
  merge_jointly<true>(share, threadIdx.x % MERGING_THREADS, static_cast<RowPiece*>(exchange), barrier, [&](int index) {
    return CutMerge{p.problem, p.division, p.records, p.max_logits, p.records.cuts[index]};
  });
}

}  // namespace ok
