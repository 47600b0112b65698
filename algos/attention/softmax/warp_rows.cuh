// Attention's masked softmax and its gradients, a warp a query. Constants: Elem, of `weights` and `dscores`,
// and SUMS_TABLES: whether a table's gradient is wanted.
#include "../../toolkit/dropout.cuh"
#include "../../toolkit/row_softmax.cuh"
#include "../shared/exact_sums.cuh"
#include "../shared/scores.cuh"
#include "../shared/sequences.cuh"

using namespace ok;

// Tensors that are absent or unwanted are null.
struct Params {
  TensorRef scores;
  TensorRef weights;
  TensorRef lse;
  TensorRef diff;
  TensorRef dlse;
  TensorRef dscores;
  TensorRef dbias;
  TensorRef dsinks;
  Sequences queries;
  Sequences keys;
  ScoreRules rules;
  DropoutRule dropout;
  ExactSums table_sums;
  int heads;
  int rows;
  int columns;  // keys.rows, and the appended keys
  int queries_before;
  int sequences_before;
  StreamState state;
};

struct Row {
  const Params& p;
  int batch;
  int head;
  int row;
  bool is_padding;
  bool is_spoiled;
  Query query;
  int query_count;
  int key_count;
  DropoutMask mask;

  __forceinline__ Row(const Params& p, long long index)
      : p(p), batch(index / p.rows / p.heads), head(index / p.rows % p.heads), row(index % p.rows) {
    const Sequence queries = find_sequence(p.queries, batch), keys = find_sequence(p.keys, batch);
    is_padding = p.queries_before + row >= queries.length;
    is_spoiled = !queries.valid || !keys.valid;
    query_count = queries.length, key_count = keys.length;
    query = policy().query(p.queries_before + row, row);
    query.batch += p.sequences_before;
    const long long sequence = static_cast<long long>(p.sequences_before) + batch;
    if (p.dropout.state.data) mask = DropoutMask(p.dropout, sequence * p.heads + head);
  }

  __forceinline__ ScorePolicy policy() const { return {p.rules, batch, head, query_count, key_count}; }

  template <class T> __forceinline__ T& at(const TensorRef& tensor, int key = 0) const {
    return *element<T>(tensor, batch, head, row, key);
  }

  __forceinline__ float logit(int key, ScoreTrail* trail = nullptr) const {
    const bool visible = key >= p.keys.rows || query.sees(key);
    if (is_spoiled) return not_a_number();
    if (!visible || is_padding || policy().draft_hides(p.queries_before + row, key)) return minus_infinity();
    float score[1] = {at<float>(p.scores, key)};
    const auto bias_of = [&](int) { return ScorePolicy::read_bias(p.rules, query, key, p.columns); };
    ScorePolicy::to_logits(score, p.rules, [&](int) { return query; }, [&](int) { return key; }, bias_of, trail);
    return score[0];
  }

  __forceinline__ float dropout_factor(int key) const {
    return p.dropout.state.data ? mask.factor(p.dropout, p.queries_before + row, key) : 1.f;
  }
};

template <class Work> __forceinline__ void for_each_row(const Params& p, Work work) {
  report_bad_lengths(p.queries, p.state, thread_in_grid(), threads_in_grid());
  report_bad_lengths(p.keys, p.state, thread_in_grid(), threads_in_grid());
  const long long count = static_cast<long long>(p.queries.batch) * p.heads * p.rows;
  for (long long index = thread_in_grid() / 32; index < count; index += threads_in_grid() / 32) {
    const Row row(p, index);
    work(row, RowSoftmax(p.columns, sink_logit(p.rules.sinks, row.head), [&](int key) { return row.logit(key); }));
  }
}

extern "C" __global__ void attn_softmax_warp(const __grid_constant__ Params p) {
  for_each_row(p, [&](const Row& row, const RowSoftmax& softmax) {
    for (int key = threadIdx.x % 32; key < p.columns; key += 32) {
      row.at<Elem>(p.weights, key) = from_float<Elem>(softmax.probability(row.logit(key)) * row.dropout_factor(key));
    }
    if (p.lse.data && threadIdx.x % 32 == 0) row.at<float>(p.lse) = softmax.normalizer.lse;
  });
}

template <ScoreInput INPUT>
__forceinline__ float gradient(float dlogit, const ScoreRules& rules, const ScoreTrail& trail) {
  return ScorePolicy::times_own_slope<INPUT>(dlogit, rules, trail) * ScorePolicy::shared_slope<INPUT>(rules);
}

template <class AddToTables> __forceinline__ void write_gradients(const Params& p, AddToTables add_to_tables) {
  for_each_row(p, [&](const Row& row, const RowSoftmax& softmax) {
    // What belongs to a hidden key or an empty row may be NaN, so it is skipped, not multiplied by zero.
    const bool is_empty = softmax.normalizer.lse == minus_infinity();
    float delta = 0.f;
    for (int key = threadIdx.x % 32; key < p.columns; key += 32) {
      const float probability = softmax.probability(row.logit(key));
      if (probability != 0.f) delta += probability * (row.dropout_factor(key) * row.at<float>(p.diff, key));
    }
    delta = lanes_sum<32>(delta) - (p.dlse.data ? row.at<float>(p.dlse) : 0.f);

    for (int key = threadIdx.x % 32; key < p.columns; key += 32) {
      ScoreTrail trail;
      float dlogit = 0.f, dscore = 0.f;
      const float probability = softmax.probability(row.logit(key, &trail)), factor = row.dropout_factor(key);
      if (probability != 0.f) {
        dlogit = probability * (__fmul_rn(factor, row.at<float>(p.diff, key)) - delta);
        dscore = gradient<BY_PRODUCT>(dlogit, p.rules, trail);
        add_to_tables(dlogit, trail.before_mod, row.query, key);
      }
      row.at<Elem>(p.dscores, key) = from_float<Elem>(dscore);
      if (p.weights.data) row.at<Elem>(p.weights, key) = from_float<Elem>(probability * factor);
      if (p.dbias.data) row.at<float>(p.dbias, key) = gradient<BY_BIAS>(dlogit, p.rules, trail);
    }
    if (p.dsinks.data && threadIdx.x % 32 == 0) {
      row.at<float>(p.dsinks) =
          is_empty ? 0.f : -expf(sink_logit(p.rules.sinks, row.head) - softmax.normalizer.lse) * delta;
    }
  });
}

extern "C" __global__ void attn_softmax_backward_warp(const __grid_constant__ Params p) {
  if constexpr (SUMS_TABLES) {
    TableGradients tables(p.table_sums, p.rules.score_inputs);
    write_gradients(p, [&](float dlogit, float score, const Query& query, int key) {
      tables.add(dlogit, score, query.batch, query.head, query.index, key);
    });
    tables.finish();
  } else {
    write_gradients(p, [](float, float, const Query&, int) {});
  }
}
