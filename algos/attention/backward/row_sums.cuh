// The small kernels around the main ones: each query's delta, the gradient of the sinks, sums over parts, and the rows
// that no tile has.
#include <oprkit/early_start.cuh>
#include "key_parts.cuh"
#include "problem.cuh"

using namespace ok;

constexpr int LANES_A_ROW = 4;

struct Params {
  GradientProblem problem;
  TensorRef dsinks;
  KeyParts parts;
  int* progress;  // of the sums of dq, if they are shared
  int sums;
  int outer;      // the length of q's batch axis, which is 1 when it is packed
  int key_outer;  // and of k's
  StreamState state;
};

struct alignas(16) Word {
  Elem at[elements_a_word<Elem>];
};

// Of every head: in dq, or in dk and dv.
__forceinline__ void fill_gradients(const GradientProblem& problem, bool of_key, int batch, int row, unsigned bits) {
  const int heads = problem.forward.heads, kv_heads = heads / problem.forward.group_size;
  if (!of_key && problem.dq.data) fill_heads<Elem, HEAD_SIZE>(problem.dq, batch, row, 0, heads, bits);
  if (of_key && problem.dk.data) fill_heads<Elem, HEAD_SIZE>(problem.dk, batch, row, 0, kv_heads, bits);
  if (of_key && problem.dv.data) fill_heads<Elem, VALUE_SIZE>(problem.dv, batch, row, 0, kv_heads, bits);
}

// Shares of dq reach only the queries that see a key. The blocks of the grid are dealt out to the sequences.
__forceinline__ void clear_unseeing_queries(const GradientProblem& problem) {
  constexpr int WORDS = HEAD_SIZE / elements_a_word<Elem>;
  const AttnProblem& forward = problem.forward;
  const int blocks = max(int(gridDim.x) / forward.queries.batch, 1);
  for (int batch = blockIdx.x / blocks; batch < forward.queries.batch; batch += gridDim.x / blocks) {
    const Sequence queries = find_sequence(forward.queries, batch), keys = find_sequence(forward.keys, batch);
    if (!queries.valid || !keys.valid) continue;
    const KeyRange seeing =
        ScorePolicy(forward.rules, batch, 0, queries.length, keys.length).queries_seeing(0, keys.length - 1);
    const int skipped = seeing.end - seeing.begin, rows = rows_to_write(forward.queries, queries.length) - skipped;
    for (int index = (blockIdx.x % blocks * blockDim.x + threadIdx.x) / 32; index < rows;
         index += blocks * blockDim.x / 32) {
      const int row = queries.start + index + (index < seeing.begin ? 0 : skipped);
      for (int word = threadIdx.x % 32; word < forward.heads * WORDS; word += 32) {
        reinterpret_cast<uint4*>(element<Elem>(problem.dq, batch, row, word / WORDS))[word % WORDS] = uint4{0, 0, 0, 0};
      }
    }
  }
}

extern "C" __global__ void attention_merge_key_parts(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  merge_key_parts(p.problem, p.parts, p.key_outer);
}

// After the main passes, if there are lengths or rows without a share of dq. It clears those and the packed rows
// outside all sequences, and reports and spoils each sequence that has a bad length on either side, a warp a sequence.
extern "C" __global__ void attention_tend_gradients(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const AttnProblem& forward = p.problem.forward;
  const long long thread = thread_in_grid(), threads = threads_in_grid();
  if (p.progress) clear_unseeing_queries(p.problem);
#pragma unroll
  for (int of_key = 0; of_key < 2; ++of_key) {
    const Sequences &all = of_key ? forward.keys : forward.queries, &others = of_key ? forward.queries : forward.keys;
    report_bad_lengths(all, p.state, thread, threads);
    for_each_spare_row(all, thread, threads, [&](int row) { fill_gradients(p.problem, of_key, 0, row, ZERO_BITS); });
    for_each_lost_row(all, thread, threads, [&](int row) { fill_gradients(p.problem, of_key, 0, row, NAN_BITS); });
    for (int batch = thread / 32; batch < all.batch; batch += threads / 32) {
      const Sequence own = find_sequence(all, batch);
      if (own.valid && find_sequence(others, batch).valid) continue;
      for (int row = thread % 32; row < rows_to_write(all, own.length); row += 32) {
        fill_gradients(p.problem, of_key, batch, own.start + row, NAN_BITS);
      }
    }
  }
}

// By the first LARGE_MARKS blocks, which do nothing else.
__forceinline__ void mark_large_rows(const GradientProblem& problem, long long rows) {
  const int heads = problem.forward.heads, tokens = problem.forward.queries.rows;
  bool has_large = false;
#pragma unroll 4
  for (long long row = thread_in_grid(); row < rows; row += LARGE_MARKS * blockDim.x) {
    const int plane = row / tokens;
    has_large |= is_large(*element<float>(problem.forward.lse, plane / heads, plane % heads, row % tokens));
  }
  has_large = __syncthreads_or(has_large);
  if (threadIdx.x == 0) problem.large_marks[blockIdx.x] = has_large;
}

// Padding gets a delta too, which nothing reads. Each excess and each progress starts as 0.
extern "C" __global__ void attention_deltas(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const GradientProblem& problem = p.problem;
  const int heads = problem.forward.heads, tokens = problem.forward.queries.rows;
  const long long rows = static_cast<long long>(p.outer) * tokens * heads;
  for (long long index = thread_in_grid(); index < p.sums; index += threads_in_grid()) p.progress[index] = 0;
  if (blockIdx.x < LARGE_MARKS) return mark_large_rows(problem, rows);
  const int marking = LARGE_MARKS * blockDim.x;
  constexpr int ROWS_A_WARP = 32 / LANES_A_ROW, WORDS = VALUE_SIZE / elements_a_word<Elem>;
  for (long long first = (thread_in_grid() - marking) / 32 * ROWS_A_WARP; first < rows;
       first += (threads_in_grid() - marking) / LANES_A_ROW) {
    const long long row = min(first + threadIdx.x % 32 / LANES_A_ROW, rows - 1);
    const int head = row % heads, token = row / heads % tokens, batch = row / heads / tokens;
    const Word* const out = reinterpret_cast<const Word*>(element<Elem>(problem.forward.out, batch, token, head));
    const Word* const diff = reinterpret_cast<const Word*>(element<Elem>(problem.diff, batch, token, head));
    float sum = 0.f;
#pragma unroll
    for (int step = 0; step < WORDS; step += LANES_A_ROW) {
      const int word = step + threadIdx.x % LANES_A_ROW;
      if (word >= WORDS) continue;
      const Word a = out[word], b = diff[word];
#pragma unroll
      for (int i = 0; i < elements_a_word<Elem>; ++i) sum = fmaf(to_float(a.at[i]), to_float(b.at[i]), sum);
    }
    sum = lanes_sum<LANES_A_ROW>(sum) - (problem.dlse.data ? *element<float>(problem.dlse, batch, head, token) : 0.f);
    float* const delta = element<float>(problem.delta, batch, head, token);
    if (threadIdx.x % LANES_A_ROW == 0) *delta = sum, delta[problem.to_excess] = 0.f;
  }
}

// A block takes a head. A sink is a key whose value is zero, so its dP is zero.
extern "C" __global__ void attention_dsinks(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const AttnProblem& forward = p.problem.forward;
  const int head = blockIdx.x, tokens = forward.queries.rows;
  const float sink = sink_logit(forward.rules.sinks, head);
  float sum = 0.f;
  for (long long row = threadIdx.x; row < static_cast<long long>(p.outer) * tokens; row += blockDim.x) {
    const int batch = row / tokens, token = row % tokens;
    const float lse = *element<float>(forward.lse, batch, head, token);
    if (lse != minus_infinity()) sum -= expf(sink - lse) * *element<float>(p.problem.delta, batch, head, token);
  }
  __shared__ float by_warp[32];
  sum = lanes_sum<32>(sum);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = lanes_sum<32>(threadIdx.x < blockDim.x / 32 ? by_warp[threadIdx.x] : 0.f);
  if (threadIdx.x == 0) *element<float>(p.dsinks, head) = sum;
}
