// What surrounds a cuDNN attention graph on ragged input: lengths in its format, and the rows it gets wrong.
#include "../../toolkit/row_softmax.cuh"
#include "problem.cuh"

using namespace ok;

struct Params {
  AttnProblem problem;
  int* lengths[2];        // of queries and keys, [batch]
  long long* offsets[5];  // into q, k, v, out and lse, in elements, [batch + 1]
  PageTable page_table;
  int* checked_pages;  // a dense copy of the table
  StreamState state;
};

// Entries that no query needs, and bad ones, become page 0.
__forceinline__ void check_pages(const Params& p, int batch) {
  const AttnProblem& problem = p.problem;
  const int queries = find_sequence(problem.queries, batch).length, keys = find_sequence(problem.keys, batch).length;
  const KeyRange seen = ScorePolicy(problem.rules, batch, 0, queries, keys).keys_seen_by(0, queries - 1);
  const int size = p.page_table.page_size, entries = problem.keys.rows / size;
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    TokenPlace place{0, 0, false};
    if (entry * size < seen.end && (entry + 1) * size > seen.begin) {
      place = find_paged_token(p.page_table, batch, entry * size, p.state);
    }
    p.checked_pages[static_cast<long long>(batch) * entries + entry] = place.valid ? place.outer : 0;
  }
}

// cuDNN trusts its lengths and page numbers, so it gets only checked ones. A block takes a sequence.
extern "C" __global__ void cudnn_prepare_lengths(const __grid_constant__ Params p) {
  const AttnProblem& problem = p.problem;
  if (p.page_table.page_size) check_pages(p, blockIdx.x);
  const int batch = problem.queries.batch;
  for (long long b = thread_in_grid(); b <= batch; b += threads_in_grid()) {
    Sequence queries = find_sequence(problem.queries, min(int(b), batch - 1));
    Sequence keys = find_sequence(problem.keys, min(int(b), batch - 1));
    if (b < batch) {
      p.lengths[0][b] = queries.length;
      p.lengths[1][b] = keys.length;
    } else {
      queries.start += queries.length;
      keys.start += keys.length;
    }
    const long long offsets[] = {queries.start * problem.q.stride[1], keys.start * problem.k.stride[1],
                                 keys.start * problem.v.stride[1], queries.start * problem.out.stride[1],
                                 queries.start * problem.lse.stride[2]};
    for (int tensor = 0; tensor < 5; ++tensor) p.offsets[tensor][b] = offsets[tensor];
  }
}

// Padding, and queries that see no key, get zeros and an lse of -inf. A block takes a sequence, and spoils a bad one.
extern "C" __global__ void cudnn_clear_rows(const __grid_constant__ Params p) {
  const AttnProblem& problem = p.problem;
  tend_to_batch(problem, p.state, thread_in_grid(), threads_in_grid());
  const int batch = blockIdx.x;
  const Sequence queries = find_sequence(problem.queries, batch), keys = find_sequence(problem.keys, batch);
  const ScorePolicy policy(problem.rules, batch, 0, queries.length, keys.length);
  const KeyRange seen = policy.keys_seen_by(0, queries.length - 1);
  const bool spoils = !queries.valid || !keys.valid ||
                      (p.page_table.page_size && finds_bad_page(p.page_table, batch, seen.begin, seen.end, p.state));
  for (int query = threadIdx.x; query < rows_to_write(problem.queries, queries.length); query += blockDim.x) {
    if (spoils || policy.keys_seen_by(query, query).end == 0) {
      fill_row(problem, batch, queries.start + query, 0, problem.heads, spoils);
    }
  }
}

// Called by a whole warp. Slow, and plain: one key at a time. cuDNN is given no rule but the scale and the band.
__forceinline__ void redo_row(const Params& p, int batch, int query, int head) {
  constexpr int SUMS = ceil_div(VALUE_SIZE, 32);
  const AttnProblem& problem = p.problem;
  const int lane = threadIdx.x % 32, kv_head = head / problem.group_size;
  const int queries = find_sequence(problem.queries, batch).length, keys = find_sequence(problem.keys, batch).length;
  const KeyRange seen = ScorePolicy(problem.rules, batch, head, queries, keys).keys_seen_by(query, query);
  const Elem* const q = element<Elem>(problem.q, batch, query, head);
  float largest = minus_infinity(), sum = 0.f, context[SUMS] = {};
  for (int key = seen.begin; key < seen.end; ++key) {
    const TokenPlace place =
        p.page_table.page_size ? find_paged_token(p.page_table, batch, key, p.state) : TokenPlace{batch, key, true};
    if (!place.valid) continue;
    const Elem* const k = element<Elem>(problem.k, place.outer, place.row, kv_head);
    const Elem* const v = element<Elem>(problem.v, place.outer, place.row, kv_head);
    float product = 0.f;
    for (int channel = lane; channel < HEAD_SIZE; channel += 32) product += to_float(q[channel]) * to_float(k[channel]);
    const float logit = ScorePolicy::scaled(lanes_sum<32>(product), problem.rules), top = fmaxf(largest, logit);
    const float shrink = expf(largest - top), weight = expf(logit - top);
    largest = top;
    sum = sum * shrink + weight;
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      context[i] = context[i] * shrink + weight * to_float(v[min(32 * i + lane, VALUE_SIZE - 1)]);
    }
  }
  const Normalizer result = normalize(largest, sum, minus_infinity());
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    if (32 * i + lane < VALUE_SIZE) {
      *element<Elem>(problem.out, batch, query, head, 32 * i + lane) = from_float<Elem>(context[i] * result.factor);
    }
  }
  if (problem.lse.data && lane == 0) *element<float>(problem.lse, batch, head, query) = result.lse;
}

// cuDNN multiplies unused values by a weight of zero, so NaN or infinity there makes a row NaN. Such rows are computed
// again, a warp a row.
extern "C" __global__ void cudnn_redo_rows(const __grid_constant__ Params p) {
  const AttnProblem& problem = p.problem;
  const long long rows = static_cast<long long>(problem.queries.batch) * problem.queries.rows * problem.heads;
  for (long long row = thread_in_grid() / 32; row < rows; row += threads_in_grid() / 32) {
    const int head = row % problem.heads, query = row / problem.heads % problem.queries.rows;
    const int batch = row / problem.heads / problem.queries.rows;
    bool has_nan = false;
    for (int channel = threadIdx.x % 32; channel < VALUE_SIZE; channel += 32) {
      has_nan |= isnan(to_float(*element<Elem>(problem.out, batch, query, head, channel)));
    }
    if (__any_sync(WHOLE_WARP, has_nan)) redo_row(p, batch, query, head);
  }
}
