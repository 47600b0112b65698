// Attention's masked softmax, a warp a query. Constant: Elem, of the weights.
#include <oprkit/row_softmax.cuh>
#include <oprkit/scores.cuh>
#include <oprkit/sequences.cuh>

using namespace ok;

struct Params {
  TensorRef scores;
  TensorRef weights;
  TensorRef lse;  // null if unwanted
  Sequences queries;
  Sequences keys;
  ScoreRules rules;
  int heads;
  int rows;
  int columns;  // keys.rows, and the appended keys
  int queries_before;
  StreamState state;
};

extern "C" __global__ void attn_softmax_warp(const __grid_constant__ Params p) {
  report_bad_lengths(p.queries, p.state, thread_in_grid(), threads_in_grid());
  report_bad_lengths(p.keys, p.state, thread_in_grid(), threads_in_grid());
  const long long count = static_cast<long long>(p.queries.batch) * p.heads * p.rows;
  for (long long index = thread_in_grid() / 32; index < count; index += threads_in_grid() / 32) {
    const int row = index % p.rows, head = index / p.rows % p.heads, batch = index / p.rows / p.heads;
    const int queries = find_sequence(p.queries, batch).length, keys = find_sequence(p.keys, batch).length;
    const Query query = describe_query(p.rules, batch, head, p.queries_before + row, row, queries, keys);
    const float slope = alibi_slope(p.rules, batch, head);
    const auto logit = [&](int key) {
      const bool visible = key >= p.keys.rows || (key >= query.visible.begin && key < query.visible.end);
      if (!visible || p.queries_before + row >= queries) return minus_infinity();
      float score[1] = {*element<float>(p.scores, batch, head, row, key)};
      adjust_scores(score, p.rules, slope, p.columns, [&](int) { return query; }, [&](int) { return key; });
      return score[0];
    };
    const float lse = warp_softmax(p.columns, sink_logit(p.rules, head), logit, [&](int key, float weight) {
      *element<Elem>(p.weights, batch, head, row, key) = from_float<Elem>(weight);
    });
    if (p.lse.data && threadIdx.x % 32 == 0) *element<float>(p.lse, batch, head, row) = lse;
  }
}
