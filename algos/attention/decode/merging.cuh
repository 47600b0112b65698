// Merges the records of a block's warps, and then those of a sequence's pieces, always in the same order.
#pragma once
#include "step.cuh"

namespace ok {

// Called by a whole block once its records are written. True in the last of `count` blocks, which then sees all their
// records, and leaves the counter at zero.
__forceinline__ bool arrives_last(int* counter, int count) {
  __syncthreads();
  if (count == 1) return true;
  int before = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
  }
  return __syncthreads_or(before == count - 1);
}

// For one piece, by a whole block.
class Merger {
 public:
  __forceinline__ Merger(const Step& step, const Piece& piece) : step_(step), piece_(piece), rows_{step.window} {}

  // records_of(crew) has one for each of the block's heads and rows.
  template <class RecordsOf> __forceinline__ void merge(RecordsOf records_of) const {
    rows_.for_each_part<STRANDS>([&](int own_head, int index, int strand) {
      const Strand merged = merge_partials<(CREWS < 8 ? CREWS : 8)>(
          CREWS, [&](int crew) { return read_strand(records_of(crew)[own_head][index], strand); });
      if (piece_.count == 1) return write_result(own_head, index, strand, merged);
      write_strand(*record_of(piece_.index, own_head, index), strand, 0, merged);
    });
    if (piece_.count > 1 && (piece_.first_team >= 0 || piece_.index == piece_.count - 1)) merge_pieces();
  }

 private:
  __forceinline__ int* counter_of(int team) const {
    return step_.state.counters + (team * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }

  __forceinline__ Record* record_of(int piece, int own_head, int index) const {
    const long long record = piece_.first_record + piece;
    const long long head = record * step_.window.cache.kv_heads + rows_.kv_head(own_head);
    return static_cast<Record*>(step_.records) + head * rows_.rows_a_head() + rows_.range().first + index;
  }

  // The block that arrives last merges. Many pieces would take it long, so runs of them are merged first, each into its
  // first record. A run counts on the counter of its first team, and the runs on that of the sequence's second. Those
  // are free, as another sequence can start only in this one's last team.
  __forceinline__ void merge_pieces() const {
    const bool has_runs = piece_.count > 2 * PIECES_AT_ONCE && !step_.division.fixed_pieces;
#pragma unroll 1
    for (int level = 0; level <= has_runs; ++level) {
      const bool is_run = level < has_runs;
      const int first = is_run ? piece_.index / PIECES_AT_ONCE * PIECES_AT_ONCE : 0;
      const int in_all = level ? ceil_div(piece_.count, PIECES_AT_ONCE) : piece_.count;
      const int count = is_run ? min(in_all - first, PIECES_AT_ONCE) : in_all;
      const int apart = (level ? PIECES_AT_ONCE : 1) * step_.window.cache.kv_heads * rows_.rows_a_head();
      if (!arrives_last(counter_of(piece_.first_team + first + level), piece_.first_team < 0 ? 1 : count)) return;
      rows_.for_each_part<STRANDS>([&](int own_head, int index, int strand) {
        Record* const record = record_of(first, own_head, index);
        const Strand merged = merge_strands(record, apart, count, strand, level);
        is_run ? write_strand(*record, strand, 1, merged) : write_result(own_head, index, strand, merged);
      });
    }
  }

  __forceinline__ void write_result(int own_head, int index, int strand, const Strand& whole) const {
    const Row row = rows_.find(own_head, index);
    const Normalizer result = normalize(whole.softmax.x, whole.softmax.y, sink_logit(step_.sinks, row.head));
    const float factor = result.factor * step_.window.cache.v.scale;
    Elem* const out = element<Elem>(step_.out, piece_.sequence, row.query, row.head, 4 * strand);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float context[4] = {whole.context[i].x, whole.context[i].y, whole.context[i].z, whole.context[i].w};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        out[(4 * STRANDS * i + e) * step_.out.stride[3]] = from_float<Elem>(context[e] * factor);
      }
    }
    if (step_.lse.data && strand == 0) *element<float>(step_.lse, piece_.sequence, row.head, row.query) = result.lse;
  }

  const Step& step_;
  const Piece& piece_;
  const BlockRows rows_;
};

}  // namespace ok
