// Sums over some axes of any layout, always in the same order. Constants: SourceElem, Elem.
// `lanes` neighbouring threads take different sums, and the rest of the block and the grid's y axis share each one.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

using namespace ok;

constexpr int THREADS = 256;
constexpr int LOADS_IN_FLIGHT = 4;

struct Params {
  Axes axes;  // those that dst keeps
  long long count;
  TensorRef src;
  TensorRef dst;
  Axes summed_axes;
  TensorRef summed_steps;  // src's strides along those
  long long terms;
  long long split_step;  // in dst, between the results of blocks that share a sum
  int lanes;
  bool is_wide;  // a thread takes 16 adjacent bytes
};

template <int WIDTH> struct alignas(WIDTH * sizeof(SourceElem)) Adjacent {
  SourceElem at[WIDTH];
};

template <int WIDTH> __forceinline__ void add_terms(float (&sums)[WIDTH], const Params& p, const SourceElem* first) {
  const long long sharers = THREADS / p.lanes, step = sharers * gridDim.y;
  for (long long term = blockIdx.y * sharers + threadIdx.x / p.lanes; term < p.terms; term += LOADS_IN_FLIGHT * step) {
    Adjacent<WIDTH> loaded[LOADS_IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (term + i * step >= p.terms) continue;
      long long at[1] = {(term + i * step) * p.summed_steps.stride[0]};
      if (p.summed_axes.count > 1) locate_element(p.summed_axes, term + i * step, {&p.summed_steps}, at);
      loaded[i] = *reinterpret_cast<const Adjacent<WIDTH>*>(first + at[0]);
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT * WIDTH; ++i) sums[i % WIDTH] += to_float(loaded[i / WIDTH].at[i % WIDTH]);
  }
}

template <int WIDTH> __forceinline__ void reduce(const Params& p, float (*shares)[THREADS]) {
  const long long units = p.count / WIDTH;
  for (long long first = static_cast<long long>(blockIdx.x) * p.lanes; first < units; first += gridDim.x * p.lanes) {
    const long long unit = first + threadIdx.x % p.lanes;
    long long at[2];
    locate_element(p.axes, unit * WIDTH, {&p.src, &p.dst}, at);
    float sums[WIDTH] = {};
    if (unit < units) add_terms(sums, p, element<SourceElem>(p.src) + at[0]);
    for (int half = THREADS / 2; half >= p.lanes; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) {
        for (int i = 0; i < WIDTH; ++i) shares[i][threadIdx.x] = sums[i];
      }
      __syncthreads();
      if (threadIdx.x < half) {
        for (int i = 0; i < WIDTH; ++i) sums[i] += shares[i][threadIdx.x + half];
      }
    }
    if (threadIdx.x < p.lanes && unit < units) {
      Elem* const target = element<Elem>(p.dst) + at[1] + blockIdx.y * p.split_step;
      for (int i = 0; i < WIDTH; ++i) target[i * p.dst.stride[p.axes.count - 1]] = from_float<Elem>(sums[i]);
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_sum_strided(const __grid_constant__ Params p) {
  constexpr int WIDE = 16 / sizeof(SourceElem);
  __shared__ float shares[WIDE][THREADS];
  p.is_wide ? reduce<WIDE>(p, shares) : reduce<1>(p, shares);
}
