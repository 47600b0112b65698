// Adjacent elements that one thread moves at once, and the groups of lanes that share a row of them.
#pragma once
#include <oprkit/numeric.cuh>

namespace ok {

template <class T, int WIDTH> struct alignas(WIDTH * sizeof(T) < 16 ? WIDTH * sizeof(T) : 16) Run {
  T at[WIDTH];
};

template <class T, int WIDTH> __forceinline__ void load_run(float (&values)[WIDTH], const T* first) {
  const Run<T, WIDTH> run = *reinterpret_cast<const Run<T, WIDTH>*>(first);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values[i] = to_float(run.at[i]);
}

// Element i is convert(values[i]).
template <class T, int WIDTH, class Convert>
__forceinline__ void store_run(T* first, const float (&values)[WIDTH], Convert convert) {
  Run<T, WIDTH> run;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) run.at[i] = convert(values[i]);
  // Assigning the struct would store it an element at a time.
  using Word = Choose<(sizeof(run) >= 16), uint4, Unsigned<sizeof(run)>>;
  constexpr int WORDS = sizeof(run) / sizeof(Word);
  const auto words = bit_cast<Run<Word, WORDS>>(run);
#pragma unroll
  for (int i = 0; i < WORDS; ++i) __stwb(reinterpret_cast<Word*>(first) + i, words.at[i]);
}

// The mask of this thread's group, where a warp is cut into groups of LANES, a power of two.
template <int LANES> __forceinline__ unsigned own_group() {
  return WHOLE_WARP >> (32 - LANES) << (threadIdx.x % 32 / LANES * LANES);
}

// Other groups of the warp need not take part.
template <int LANES> __forceinline__ float group_max(float x) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) x = fmaxf(x, __shfl_xor_sync(own_group<LANES>(), x, step));
  return x;
}

}  // namespace ok
