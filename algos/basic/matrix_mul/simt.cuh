// A batched matrix product in float32 arithmetic, for any strides. Constants: Elem, OutElem, TILE.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

using namespace ok;

constexpr int SIDE = 16;  // a block is SIDE x SIDE threads
constexpr int EACH = TILE / SIDE;
constexpr int DEPTH = 16;

struct Steps {
  long long row;
  long long column;
};

struct Params {
  Axes axes;  // of the batch
  long long count;
  TensorRef c;
  TensorRef a;
  TensorRef b;
  TensorRef bias;
  Steps c_steps;
  Steps a_steps;
  Steps b_steps;
  long long bias_step;
  long long m;
  long long n;
  long long k;
};

// Loads [DEPTH, TILE] values, with neighbouring threads along whichever axis is dense in memory.
__forceinline__ void load_tile(float (&tile)[DEPTH][TILE + 1], const Elem* source, long long depth_step,
                               long long width_step, long long depth_left, long long width_left) {
  for (int i = threadIdx.x; i < DEPTH * TILE; i += SIDE * SIDE) {
    const int deep = depth_step == 1 ? i % DEPTH : i / TILE, wide = depth_step == 1 ? i / DEPTH : i % TILE;
    const bool inside = deep < depth_left && wide < width_left;
    tile[deep][wide] = inside ? to_float(source[deep * depth_step + wide * width_step]) : 0.f;
  }
}

extern "C" __global__ void __launch_bounds__(SIDE* SIDE) matrix_mul_simt(const __grid_constant__ Params p) {
  __shared__ float a_tile[DEPTH][TILE + 1], b_tile[DEPTH][TILE + 1];
  const long long tiles_down = (p.m + TILE - 1) / TILE, tiles_across = (p.n + TILE - 1) / TILE;
  const long long first_row = blockIdx.x / tiles_across % tiles_down * TILE;
  const long long first_column = blockIdx.x % tiles_across * TILE;
  long long at[4];
  locate_element(p.axes, blockIdx.x / tiles_across / tiles_down, {&p.c, &p.a, &p.b, &p.bias}, at);
  const Elem* const a = element<Elem>(p.a) + at[1] + first_row * p.a_steps.row;
  const Elem* const b = element<Elem>(p.b) + at[2] + first_column * p.b_steps.column;

  const int own_row = threadIdx.x / SIDE, own_column = threadIdx.x % SIDE;
  float sum[EACH][EACH] = {};
  for (long long k = 0; k < p.k; k += DEPTH) {
    load_tile(a_tile, a + k * p.a_steps.column, p.a_steps.column, p.a_steps.row, p.k - k, p.m - first_row);
    load_tile(b_tile, b + k * p.b_steps.row, p.b_steps.row, p.b_steps.column, p.k - k, p.n - first_column);
    __syncthreads();
#pragma unroll
    for (int deep = 0; deep < DEPTH; ++deep) {
#pragma unroll
      for (int e = 0; e < EACH * EACH; ++e) {
        const int i = e / EACH, j = e % EACH;
        sum[i][j] += a_tile[deep][own_row + i * SIDE] * b_tile[deep][own_column + j * SIDE];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int e = 0; e < EACH * EACH; ++e) {
    const long long row = first_row + own_row + e / EACH * SIDE, column = first_column + own_column + e % EACH * SIDE;
    if (row >= p.m || column >= p.n) continue;
    const float bias = p.bias.data ? to_float(element<OutElem>(p.bias)[at[3] + column * p.bias_step]) : 0.f;
    element<OutElem>(p.c)[at[0] + row * p.c_steps.row + column * p.c_steps.column] =
        from_float<OutElem>(sum[e / EACH][e % EACH] + bias);
  }
}
