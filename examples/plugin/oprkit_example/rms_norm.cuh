// Constants: Elem, THREADS.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  TensorRef src;
  TensorRef weight;
  TensorRef dst;
  int width;
  float epsilon;
};

extern "C" __global__ void rms_norm(const __grid_constant__ Params p) {
  const auto read = [&](int column) { return to_float(*element<Elem>(p.src, blockIdx.x, column)); };
  __shared__ float sums[THREADS];
  float sum = 0.f;
  for (int column = threadIdx.x; column < p.width; column += THREADS) sum += read(column) * read(column);
  sums[threadIdx.x] = sum;
  for (int half = THREADS / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  __syncthreads();
  const float scale = 1.f / sqrtf(sums[0] / p.width + p.epsilon);
  for (int column = threadIdx.x; column < p.width; column += THREADS) {
    const float weight = to_float(*element<Elem>(p.weight, column));
    *element<Elem>(p.dst, blockIdx.x, column) = from_float<Elem>(read(column) * scale * weight);
  }
}
