// Implicit GEMM without tensor cores, for any format and strides. A block computes 64 pixels of 64 channels.
// Constants: WIDTH, the input channels that are loaded and multiplied as one word: 1, or 4 for dp4a; IS_DEEP; and
// HAS_ZERO_POINT, under which dp4a also sums what real zeros would give, to subtract that.
#include "problem.cuh"

using namespace ok;

constexpr int THREADS = 256, TILE = 64, DEPTH = 16;

struct Params {
  ConvProblem problem;
  StreamState state;
};

// One term of every sum: a tap and WIDTH input channels.
struct Term {
  long long src;  // offsets, in elements
  long long filter;
  Pair shift;
};

struct Shared {
  Term terms[THREADS];
  Sum src[DEPTH][TILE];
  alignas(16) Sum filter[DEPTH][TILE + 4];
};

template <class T> __forceinline__ Sum load_word(const T* address) {
  if constexpr (WIDTH == 4) return *reinterpret_cast<const int*>(address);
  return widened(*address);
}

__forceinline__ Sum load_src(const ConvProblem& p, const Elem* address, bool is_in_image) {
  return WIDTH == 1 ? read_src(p, address, is_in_image) : is_in_image ? load_word(address) : Sum(p.padding);
}

__forceinline__ Sum multiply_add(Sum a, Sum b, Sum sum) {
  if constexpr (WIDTH == 1) return sum + a * b;
  if constexpr (is_same<Elem, quint8_t>) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(reinterpret_cast<int&>(sum)) : "r"(int(a)), "r"(int(b)));
  } else {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(reinterpret_cast<int&>(sum)) : "r"(int(a)), "r"(int(b)));
  }
  return sum;
}

__forceinline__ Term find_term(const ConvProblem& p, int group, unsigned index) {
  const unsigned input = index / (p.taps.h * p.taps.w) * WIDTH, channel = group * p.inputs + input;
  const int i = index / p.taps.w % p.taps.h, j = index % p.taps.w;
  const Pair shift{i * p.dilation.h, j * p.dilation.w};
  return {at<Elem>(p.src, {0, shift.h, shift.w}, channel) - element<Elem>(p.src),
          element<Elem>(p.filter, group, 0, input / LANES, i, j, input % LANES) - element<Elem>(p.filter), shift};
}

__forceinline__ void compute_tile(Shared& shared, const Params& params, long long first_pixel, int group,
                                  int first_output) {
  const ConvProblem& p = params.problem;
  const int terms = p.inputs / WIDTH * p.taps.h * p.taps.w, low = threadIdx.x % 16, high = threadIdx.x / 16;
  // The top left of the window whose values this thread loads.
  Pixel corner = find_pixel(p.result, min(first_pixel + threadIdx.x % TILE, p.pixels - 1));
  corner = {corner.batch, corner.h * p.stride.h - p.pad.h, corner.w * p.stride.w - p.pad.w};
  const Elem* const window = at<Elem>(p.src, corner, 0);

  Sum sums[4][4] = {};
  WholeSum<IS_DEEP> carried[4][4] = {};
  for (unsigned first = 0; first < terms; first += DEPTH) {
    __syncthreads();
    if (first % THREADS == 0) {
      shared.terms[threadIdx.x] = find_term(p, group, min(first + threadIdx.x, terms - 1));
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = threadIdx.x / TILE + 4 * i, output = high + 16 * i;
      const Term& term = shared.terms[(first + k) % THREADS];
      const bool is_read = first + k < terms && is_inside(p.image, corner.h + term.shift.h, corner.w + term.shift.w);
      shared.src[k][threadIdx.x % TILE] = load_src(p, window + term.src, is_read);
      const FilterElem* const weights = element<FilterElem>(p.filter, 0, min(first_output + output, p.outputs - 1));
      shared.filter[low][output] =
          first + low < terms ? load_word(weights + shared.terms[(first + low) % THREADS].filter) : 0;
    }
    __syncthreads();
    Sum of_zeros[4] = {};
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
#pragma unroll
      for (int j = 0; j < 4 * HAS_ZERO_POINT; ++j) {
        of_zeros[j] = multiply_add(p.padding, shared.filter[k][4 * high + j], of_zeros[j]);
      }
#pragma unroll
      for (int e = 0; e < 16; ++e) {
        sums[e / 4][e % 4] =
            multiply_add(shared.src[k][low + e / 4 * 16], shared.filter[k][4 * high + e % 4], sums[e / 4][e % 4]);
      }
    }
#pragma unroll
    for (int e = 0; e < 16 * HAS_ZERO_POINT; ++e) sums[e / 4][e % 4] -= of_zeros[e % 4];
#pragma unroll
    for (int e = 0; e < 16 * IS_DEEP; ++e) {
      carried[e / 4][e % 4] += sums[e / 4][e % 4];
      sums[e / 4][e % 4] = 0;
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first_pixel + low + 16 * i >= p.pixels) return;
    const Pixel pixel = find_pixel(p.result, first_pixel + low + 16 * i);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int output = first_output + 4 * high + j;
      if (output < p.outputs) {
        finish(p, IS_DEEP ? carried[i][j] : sums[i][j], pixel, group * p.outputs + output, params.state);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) conv_simt(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const ConvProblem& p = params.problem;
  const int tiles_a_group = ceil_div(p.outputs, TILE), columns = p.groups * tiles_a_group;
  for (long long tile = blockIdx.x; tile / columns * TILE < p.pixels; tile += gridDim.x) {
    const int column = tile % columns;
    compute_tile(shared, params, tile / columns * TILE, column / tiles_a_group, column % tiles_a_group * TILE);
  }
}
