// One thread. The addition is atomic so that calls on two streams never get the same offset.
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  unsigned long long* counter;
  TensorRef rng_state;
  unsigned long long seed;
};

extern "C" __global__ void next_rng_state(const __grid_constant__ Params p) {
  *element<unsigned long long>(p.rng_state, 0) = p.seed;
  *element<unsigned long long>(p.rng_state, 1) = atomicAdd(p.counter, 1ull);
}
