// One warp's attention over the tiles that it is given, with an online softmax.
#pragma once
#include "products.cuh"
#include "records.cuh"

namespace ok {

// A run of the rows that share a KV head. Those are ordered by query, then by head.
struct RowRange {
  int first;
  int count;
};

struct Row {
  int query;
  int head;
};

__forceinline__ Row find_row(const CacheWindow& window, int kv_head, int row) {
  const int query = window.queries == 1 ? 0 : unsigned(row) / unsigned(window.group_size);
  return {query, (kv_head - query) * window.group_size + row};
}

class WarpAttention {
 public:
  __forceinline__ WarpAttention(const CacheWindow& window, const QueryTile& q, int sequence, int length, int kv_head,
                                const RowRange& rows)
      : products_(q, rows.count), sequence_(sequence) {
    for_each_row([&](int t, int r, int index) {
      const Row row = find_row(window, kv_head, rows.first + min(index, rows.count - 1));
      queries_[t][r] = describe_query(window, sequence, length, row.head, row.query);
      largest_[t][r] = minus_infinity();
    });
  }

  __forceinline__ void absorb(Stage& stage, const CacheWindow& window, const ScoreScaling& scaling, const Draft& draft,
                              const SeenTokens& seen, KeyBlock<TILE_TOKENS> tile) {
    Scores scores = {};
    products_.add_scores(scores, stage.k);
    for_each_score([&](int t, int e) { scores[t][e] *= stage.key_scale(token_in_tile(e)); });
    const auto query_of = [&](int i) -> const Query& { return queries_[i / 4][i % 2]; };
    const auto token_of = [&](int i) {
      const int index = tile.first_key + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
      return CachedToken{seen.position(index), index < seen.count()};
    };
    auto& in_one_run = reinterpret_cast<float (&)[4 * ROW_TILES]>(scores);
    to_masked_logits(in_one_run, window, scaling, query_of, token_of, !tile.ends_after({0, seen.count()}));
    if (HAS_DRAFT_MASK && tile.first_key + TILE_TOKENS > seen.count() - window.queries) {
      hide_by_draft(in_one_run, window, draft, sequence_, seen.length, query_of, token_of);
    }

    const float value_scales[2] = {stage.value_scale(token_in_tile(0)), stage.value_scale(token_in_tile(2))};
    Scores ranks;
    for_each_score([&](int t, int e) { ranks[t][e] = rank(scores[t][e], value_scales[e / 2]); });
    // A new maximum soon becomes rare, so most tiles need no shuffle and no rescaling.
    bool has_grown = false;
    for_each_score([&](int t, int e) { has_grown |= ranks[t][e] > largest_[t][e % 2]; });
    if (__any_sync(WHOLE_WARP, has_grown)) rescale(ranks);
    for_each_score([&](int t, int e) {
      scores[t][e] = shrink_factor(scores[t][e], largest_[t][e % 2]);
      sum_[t][e % 2] += scores[t][e];
      scores[t][e] *= value_scales[e / 2];
    });
    products_.add_values(context_, scores, stage.v);
  }

  // A sum of NaN survives every merge, and spoils the row's output and lse.
  __forceinline__ void write(Record* records, int rows, bool spoils, float value_scale) const {
    for_each_row([&](int t, int r, int index) {
      const float sum = lanes_sum<8, 4>(sum_[t][r]);
      if (index >= rows) return;
      if (threadIdx.x % 32 < 4) records[index].softmaxes[0] = {largest_[t][r], spoils ? not_a_number() : sum};
      float* const context = reinterpret_cast<float*>(records[index].context);
#pragma unroll
      for (int e = r; e < Products::SUMS; e += 2) {
        if (Products::channel_of(e) < VALUE_SIZE) context[Products::channel_of(e)] = context_[t][e] * value_scale;
      }
    });
  }

 private:
  static __forceinline__ int token_in_tile(int e) { return threadIdx.x % 32 / 4 + e / 2 * 8; }

  // Weights are taken against the largest of these. A weight is multiplied by its value's scale before it is rounded,
  // and float16 has too little range for that unless the scale counts here. The limit keeps the sums finite.
  static __forceinline__ float rank(float logit, float value_scale) {
    if (VALUE_SCALES != BY_TOKEN || !is_same<Elem, float16_t>) return logit;
    return logit + fminf(fmaxf(__logf(value_scale), -45.f), 45.f);
  }

  __forceinline__ void rescale(const Scores& scores) {
    for_each_row([&](int t, int r, int) {
      const float top = fmaxf(largest_[t][r], lanes_max<8, 4>(fmaxf(scores[t][r], scores[t][r + 2])));
      const float factor = shrink_factor(largest_[t][r], top);
      largest_[t][r] = top;
      sum_[t][r] *= factor;
#pragma unroll
      for (int e = r; e < Products::SUMS; e += 2) context_[t][e] *= factor;
    });
  }

  // Calls visit(row tile, which of the lane's two, index among the block's rows).
  template <class Visit> static __forceinline__ void for_each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) visit(i / 2, i % 2, int(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2));
  }

  template <class Visit> static __forceinline__ void for_each_score(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; ++i) visit(i / 4, i % 4);
  }

  const Products products_;
  const int sequence_;
  Query queries_[ROW_TILES][2];
  float largest_[ROW_TILES][2];
  float sum_[ROW_TILES][2] = {};  // over this lane's tokens only
  float context_[ROW_TILES][Products::SUMS] = {};
};

}  // namespace ok
