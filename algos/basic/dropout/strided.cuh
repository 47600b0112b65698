// Dropout on any layouts. A thread takes 16 columns of two rows that share their draws. Constant: Elem.
#include "../../toolkit/dropout.cuh"
#include <oprkit/numeric.cuh>

using namespace ok;

struct Params {
  Axes axes;  // of the planes
  long long count;
  TensorRef dst;
  TensorRef src;
  long long dst_steps[2];  // between rows, and between columns
  long long src_steps[2];
  long long rows;
  long long columns;
  long long first_plane;
  DropoutRule rule;
};

struct alignas(16) Run {
  Elem at[16];
};

__forceinline__ bool is_whole_run(const Elem* first, long long step, int count) {
  return count == 16 && step == 1 && reinterpret_cast<unsigned long long>(first) % 16 == 0;
}

__forceinline__ Run load_run(const Elem* first, long long step, int count) {
  if (is_whole_run(first, step, count)) return *reinterpret_cast<const Run*>(first);
  Run run;
#pragma unroll
  for (int i = 0; i < 16; ++i) run.at[i] = i < count ? first[i * step] : Elem{};
  return run;
}

__forceinline__ void store_run(Elem* first, long long step, int count, const Run& run) {
  if (is_whole_run(first, step, count)) {
    *reinterpret_cast<Run*>(first) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i < count) first[i * step] = run.at[i];
  }
}

extern "C" __global__ void dropout_strided(const __grid_constant__ Params p) {
  const long long runs = (p.columns + 15) / 16, row_pairs = (p.rows + 15) / 16 * 8;
  for (long long index = thread_in_grid(); index < p.count * row_pairs * runs; index += threads_in_grid()) {
    const long long plane = index / runs / row_pairs, pair = index / runs % row_pairs;
    const int first_row = pair / 8 * 16 + pair % 8, first_column = index % runs * 16;
    if (first_row >= p.rows) continue;
    long long at[2];
    locate_element(p.axes, plane, {&p.dst, &p.src}, at);
    uint2 drawn[8] = {};
    if (p.rule.state.data) {
      const DropoutMask mask(p.rule, p.first_plane + plane);
#pragma unroll
      for (int i = 0; i < 8; ++i) drawn[i] = mask.draw(first_row, first_column + i);
    }
    const int count = min(p.columns - first_column, 16ll);
    for (long long row = first_row; row < min(first_row + 9ll, p.rows); row += 8) {
      Run run = load_run(element<Elem>(p.src) + at[1] + row * p.src_steps[0] + first_column * p.src_steps[1],
                         p.src_steps[1], count);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const bool kept = DropoutMask::keeps(p.rule, drawn[i % 8], row & 8, i / 8);
        run.at[i] = from_float<Elem>(kept ? to_float(run.at[i]) * p.rule.keep_scale : 0.f);
      }
      store_run(element<Elem>(p.dst) + at[0] + row * p.dst_steps[0] + first_column * p.dst_steps[1], p.dst_steps[1],
                count, run);
    }
  }
}
