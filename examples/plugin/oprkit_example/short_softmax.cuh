// Constants: Elem, WIDTH.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  TensorRef src;
  TensorRef dst;
  long long rows;
};

extern "C" __global__ void short_softmax(const __grid_constant__ Params p) {
  const long long row = thread_in_grid();
  if (row >= p.rows) return;
  float values[WIDTH], top = minus_infinity(), sum = 0.f;
  for (int i = 0; i < WIDTH; ++i) top = fmaxf(top, values[i] = to_float(*element<Elem>(p.src, row, i)));
  // A row that is all -inf gives zeros. In any other, the largest weight is 1.
  for (int i = 0; i < WIDTH; ++i) sum += values[i] = expf(values[i] - (top == minus_infinity() ? 0.f : top));
  for (int i = 0; i < WIDTH; ++i) {
    *element<Elem>(p.dst, row, i) = from_float<Elem>(values[i] / (sum == 0.f ? 1.f : sum));
  }
}
