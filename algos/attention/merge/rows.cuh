// Merges two results of attention, a group of lanes a row. Constants: Elem, VALUE_SIZE, WIDTH, LANES.
#include <oprkit/params.cuh>
#include "../shared/runs.cuh"

using namespace ok;

struct Side {
  TensorRef out;  // [batch, token, head, channel]
  TensorRef lse;  // [batch, head, token]
};

struct Params {
  Side a;
  Side b;
  Side merged;  // it may be `a`, and its lse is null if unwanted
  long long rows;
  long long tokens;
  long long heads;
};

extern "C" __global__ void merge_attention_rows(const __grid_constant__ Params p) {
  for (long long row = thread_in_grid() / LANES; row < p.rows; row += threads_in_grid() / LANES) {
    const long long head = row % p.heads, token = row / p.heads % p.tokens, batch = row / p.heads / p.tokens;
    const float lse_a = *element<float>(p.a.lse, batch, head, token),
                lse_b = *element<float>(p.b.lse, batch, head, token);
    const bool has_a = lse_a != minus_infinity(), has_b = lse_b != minus_infinity();
    const float top = has_a || has_b ? fmaxf(lse_a, lse_b) : 0.f;
    const float weight_a = expf(lse_a - top), weight_b = expf(lse_b - top), total = weight_a + weight_b;
    const float share_a = weight_a / total, share_b = weight_b / total;
    for (int channel = threadIdx.x % LANES * WIDTH; channel < VALUE_SIZE; channel += LANES * WIDTH) {
      const auto at = [&](const Side& side) { return element<Elem>(side.out, batch, token, head, channel); };
      float a[WIDTH], b[WIDTH];
      load_run(a, at(p.a));
      load_run(b, at(p.b));
      // An empty side may hold NaN, so it is skipped, not multiplied by zero.
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) a[i] = (has_a ? share_a * a[i] : 0.f) + (has_b ? share_b * b[i] : 0.f);
      store_run(at(p.merged), a, [](float x) { return from_float<Elem>(x); });
    }
    __syncwarp(own_group<LANES>());  // in place, all lanes must have read lse_a
    if (p.merged.lse.data && threadIdx.x % LANES == 0) {
      *element<float>(p.merged.lse, batch, head, token) = top + logf(total);
    }
  }
}
