// Where the GPU has too few tiles of keys, each is cut into parts that meet different queries. A part leaves its dk and
// dv in float32, and `attention_merge_key_parts` adds them up in a fixed order.
#pragma once
#include "../shared/fragments.cuh"
#include "problem.cuh"

namespace ok {

// A row has dk and then dv, in runs of 16 channels. A run lies as four threads hold it, so each stores 16 bytes.
constexpr int KEY_RUNS = ceil_div(HEAD_SIZE, 16), VALUE_RUNS = ceil_div(VALUE_SIZE, 16);

struct KeyParts {
  TensorRef sums;  // [part, batch, token, kv_head, channel], or null if there is one part
  int count;
};

struct KeyPart {
  const KeyParts& parts;
  const Sequences& all;
  int batch;
  int kv_head;
  int part;
  int start;
  int length;

  // A warp's 16 rows, from their `first_run` on.
  template <bool OF_VALUES, int N>
  __forceinline__ void store(const float (&sums)[N], int first_key, int first_run = 0) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_key + own_row(row);
      if (key >= rows_to_write(all, length)) continue;
      float4* const runs = reinterpret_cast<float4*>(element<float>(parts.sums, part, batch, start + key, kv_head));
#pragma unroll
      for (int run = 0; run < N / 8 && first_run + run < (OF_VALUES ? VALUE_RUNS : KEY_RUNS); ++run) {
        const float* const own = sums + 8 * run + 2 * row;
        runs[4 * (OF_VALUES * KEY_RUNS + first_run + run) + threadIdx.x % 4] = {own[0], own[1], own[4], own[5]};
      }
    }
  }
};

// The rows of packed keys that no sequence has get whatever the workspace held, until `attention_tend_gradients`.
__forceinline__ void merge_key_parts(const GradientProblem& problem, const KeyParts& parts, int outer) {
  constexpr int WORDS = 4 * (KEY_RUNS + VALUE_RUNS);
  const int kv_heads = problem.forward.heads / problem.forward.group_size, tokens = problem.forward.keys.rows;
  const long long words = static_cast<long long>(outer) * tokens * kv_heads * WORDS;
  for (long long index = thread_in_grid(); index < words; index += threads_in_grid()) {
    const float4* const first = static_cast<const float4*>(parts.sums.data) + index;
    float4 sum{0.f, 0.f, 0.f, 0.f};
#pragma unroll 8
    for (int part = 0; part < parts.count; ++part) {
      const float4 more = first[part * words];
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    const unsigned row = index / WORDS, word = index % WORDS;
    const bool of_values = word >= 4 * KEY_RUNS;
    const int channel = (word / 4 - of_values * KEY_RUNS) * 16 + word % 4 * 2;
    const TensorRef& gradient = of_values ? problem.dv : problem.dk;
    if (!gradient.data) continue;
    Elem* const to =
        element<Elem>(gradient, row / kv_heads / tokens, row / kv_heads % tokens, row % kv_heads) + channel;
    const int size = of_values ? VALUE_SIZE : HEAD_SIZE;
    if (channel < size) store_pair(to, sum.x, sum.y);
    if (channel + 8 < size) store_pair(to + 8, sum.z, sum.w);
  }
}

}  // namespace ok
