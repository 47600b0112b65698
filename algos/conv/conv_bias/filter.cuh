// A filter in the forms that the kernels on tensor cores read; filter.py and tap_sums.py describe them.
// Constants: those of folding.cuh, and COLUMN_RUN, the RUN of columns.cuh.
#include <oprkit/early_start.cuh>
#include "columns.cuh"
#include "folding.cuh"
#include "tap_sums.cuh"

using namespace ok;

struct PackParams {
  TensorRef filter;  // as in ConvProblem
  uint4* packed;
  long long words;
  int inputs;  // of one group before merging, as are the outputs
  int outputs;
  Pair taps;
  Divisor merged;
  Divisor rows_a_group;  // of `packed`, as are the next three
  int words_a_row;
  Divisor words_a_row_of_taps;
  Divisor words_a_tap;
  bool has_words;  // whether each word lies in the filter as it is, if at all
};

constexpr int WORD = elements_a_word<Elem>;

// Element e of a word of `packed`, or null where that is zero.
__forceinline__ const FilterElem* find_weight(const PackParams& p, int row, int word, int e) {
  const auto [group, column] = divide(row, p.rows_a_group);
  const auto [down, in_row] = divide(word, p.words_a_row_of_taps);
  const auto [across, part] = divide(in_row, p.words_a_tap);
  const Content content = content_of(part * WORD + e);
  const int output = channel_of_column<COLUMN_RUN>(column), i = down * FOLD_H + content.h,
            j = across * FOLD_W + content.w;
  const unsigned input = content.channel - divide(group, p.merged).rest * p.inputs;
  const bool exists = output < p.outputs && content.h < FOLD_H && input < p.inputs && is_inside(p.taps, i, j);
  return exists ? element<FilterElem>(p.filter, group, output, input / LANES, i, j, input % LANES) : nullptr;
}

// A thread writes a word.
extern "C" __global__ void conv_pack_filter(const __grid_constant__ PackParams p) {
  const long long index = thread_in_grid();
  wait_for_previous_kernel();
  if (index >= p.words) return;
  const int row = p.words >> 32 ? index / p.words_a_row : unsigned(index) / p.words_a_row;
  const auto place = [&](int e) { return find_weight(p, row, index - 1ll * row * p.words_a_row, e); };
  Run<FilterElem, WORD> word;
  if (p.has_words) {
    if (place(0)) word = word.from(place(0));
  } else {
#pragma unroll
    for (int e = 0; e < WORD; ++e) {
      if (place(e)) word.put(e, *place(e));
    }
  }
  word.store(reinterpret_cast<FilterElem*>(p.packed + index));
}

struct SumParams {
  TensorRef filter;
  TapSums table;
  int inputs;
  int outputs;
  Pair taps;
};

// A block sums one output channel: first each tap, and then those of each border. Without borders, all taps count as
// one.
extern "C" __global__ void conv_sum_taps(const __grid_constant__ SumParams p) {
  extern __shared__ int of_tap[];
  const Cuts& cuts = p.table.cuts;
  const int group = blockIdx.x / p.outputs, output = blockIdx.x % p.outputs, taps = p.taps.h * p.taps.w;
  const int borders = count_borders(cuts), kept = borders > 1 ? taps : 1;
  for (int tap = threadIdx.x; tap < kept; tap += blockDim.x) of_tap[tap] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  for (int tap = threadIdx.x / 32; tap < taps; tap += blockDim.x / 32) {
    const qint8_t* const weights = element<qint8_t>(p.filter, group, output, 0, tap / p.taps.w, tap % p.taps.w);
    int sum = 0;
#pragma unroll 4
    for (unsigned input = threadIdx.x % 32; input < p.inputs; input += 32) {
      sum += weights[input / LANES * p.filter.stride[2] + input % LANES * p.filter.stride[5]];
    }
    sum = __reduce_add_sync(WHOLE_WARP, sum);
    if (threadIdx.x % 32 == 0) atomicAdd(of_tap + tap % kept, sum);
  }
  __syncthreads();
  for (int border = threadIdx.x; border < borders; border += blockDim.x) {
    const int rows = border / (cuts.left * cuts.right), columns = border % (cuts.left * cuts.right);
    const int top = rows / cuts.bottom, bottom = rows % cuts.bottom, left = columns / cuts.right,
              right = columns % cuts.right;
    int sum = 0;
    for (int tap = 0; tap < kept; ++tap) {
      const int i = tap / p.taps.w, j = tap % p.taps.w;
      if (!border || i < top || i >= p.taps.h - bottom || j < left || j >= p.taps.w - right) sum += of_tap[tap];
    }
    *const_cast<int*>(sums_of(p.table, border, group, output)) = sum;
  }
}
