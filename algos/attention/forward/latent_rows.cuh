// The softmax of a warp's 16 rows of a piece, and the writing of their results.
#pragma once
#include "latent_blocks.cuh"
#include "online_softmax.cuh"

namespace ok {

struct PieceStrip {
  const AttnProblem& problem;
  const Division& division;
  const Piece& piece;
  int first;  // within the tile

  __forceinline__ StripRow operator[](int row) const {
    return find_row(problem, division, piece.kv_head, piece.first_row + first + row);
  }
  __forceinline__ bool is_written(const StripRow& row) const {
    return row.query < rows_to_write(problem.queries, piece.queries);
  }
  __forceinline__ bool has_record() const { return piece.first_record_row >= 0; }
  __forceinline__ int record_row(int row) const { return piece.first_record_row + first + row; }
};

class PieceSoftmax {
 public:
  __forceinline__ PieceSoftmax(const PieceStrip& strip)
      : softmax_(strip.problem, strip.piece.batch, strip, strip.piece.queries, strip.piece.keys) {}

  // From a block's products to its weights, and the factors for what was summed before.
  template <int N>
  __forceinline__ void absorb(float (&scores)[N], unsigned (&weights)[N / 2], float (&rescale)[2],
                              const KeyFactors& factors, const ScoreRules& rules, int first_key) {
    const KeyBlock<2 * N> block{first_key};
    const auto of_score = [&](int e) { return factors.of_scores[own_first_column() + column_of(e)]; };
#pragma unroll
    for (int e = 0; KEY_SCALES != UNSCALED && e < N; ++e) scores[e] *= of_score(e);
    softmax_.apply_rules(scores, softmax_.load_terms(rules, block), rules, block);
    if (HAS_KEY_SLOTS && __any_sync(WHOLE_WARP, factors.marks_a_gap())) {
#pragma unroll
      for (int e = 0; e < N; ++e) scores[e] = of_score(e) < 0.f ? minus_infinity() : scores[e];
    }
    if constexpr (VALUE_SCALES == UNSCALED) {
      softmax_.absorb(scores, weights, rescale, rules);
    } else {
      softmax_.absorb(scores, scores, rescale, rules);
      scale_weights(scores, rescale, factors);
      pack_fragment<Elem>(weights, scores);
    }
  }

  // Gives the factors on the sums of values. The warp that `writes` leaves lse, or the record's softmax.
  __forceinline__ void finish(float (&factors)[2], const PieceStrip& strip, const Records& records,
                              const TensorRef& max_logits, bool is_spoiled, bool writes) const {
    const AttnProblem& problem = strip.problem;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const StripRow own = strip[own_row(row)];
      float2 summary = softmax_.summary(row, problem.rules, own.query >= strip.piece.queries);
      if (is_spoiled) summary.y = not_a_number();
      const Normalizer result = normalize(summary.x, summary.y, sink_logit(problem.rules.sinks, own.head));
      factors[row] =
          (strip.has_record() ? 1.f : result.factor) * problem.value_scale * (VALUE_SCALES == UNSCALED ? 1.f : unit_);
      if (!writes || threadIdx.x % 4 || !strip.is_written(own)) continue;
      if (strip.has_record()) {
        records.softmaxes[strip.record_row(own_row(row))] = summary;
      } else {
        write_statistics(problem, max_logits, strip.piece.batch, own.head, strip.piece.query_start + own.query, summary,
                         result.lse);
      }
    }
  }

 private:
  // By the values' scales, over the largest so far, which keeps the weights within the range of float16.
  template <int N>
  __forceinline__ void scale_weights(float (&weights)[N], float (&rescale)[2], const KeyFactors& factors) {
    const auto of_weight = [&](int e) { return factors.of_weights[own_first_column() + column_of(e)]; };
    float largest = unit_;
#pragma unroll
    for (int e = 0; e < N; e += 4) largest = fmaxf(largest, fmaxf(of_weight(e), of_weight(e + 1)));
    largest = lanes_max<4>(largest);
    const float inverse = __frcp_rn(largest), fall = largest == unit_ ? 1.f : unit_ * inverse;
#pragma unroll
    for (int e = 0; e < N; ++e) weights[e] *= of_weight(e) * inverse;
    rescale[0] *= fall, rescale[1] *= fall, unit_ = largest;
  }

  OnlineSoftmax<> softmax_;
  float unit_ = 0x1p-126f;
};

// The warp's 2 N channels from `first_channel` on, to `out` or to the record.
template <int N>
__forceinline__ void write_context(const float (&context)[N], const float (&factors)[2], int first_channel,
                                   const PieceStrip& strip, const Records& records) {
  const int channels = VALUE_SIZE - first_channel;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const StripRow own = strip[own_row(row)];
    const int written = strip.is_written(own) ? channels : 0;
    const auto scaled = [&](int e) { return context[e] * factors[row]; };
    if (strip.has_record()) {
      float* const target =
          records.contexts + strip.record_row(own_row(row)) * VALUE_SIZE + first_channel + own_first_column();
#pragma unroll
      for (int e = 2 * row; e < N; e += 4) {
        if (column_of(e) < written) *reinterpret_cast<float2*>(target + column_of(e)) = {scaled(e), scaled(e + 1)};
      }
      continue;
    }
    const int own_channel = threadIdx.x % 4 * 8;
    Elem* const target =
        element<Elem>(strip.problem.out, strip.piece.batch, strip.piece.query_start + own.query, own.head) +
        first_channel + own_channel;
#pragma unroll
    for (int first = 0; first < N; first += 16) {
      unsigned words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = pack_pair<Elem>(scaled(first + 4 * i + 2 * row), scaled(first + 4 * i + 2 * row + 1));
      }
      trade_pairs(words);
      if (2 * first < written - own_channel) {
        *reinterpret_cast<uint4*>(target + 2 * first) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

}  // namespace ok
