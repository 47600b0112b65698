// A copy between any two layouts, in the widest words that both allow.
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  Axes axes;
  long long count;
  TensorRef dst;
  TensorRef src;
  int word_bytes;  // the unit of `axes` and of the strides
};

template <class Word> __forceinline__ void copy_words(const Params& p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) {
    long long at[2];
    locate_element(p.axes, index, {&p.dst, &p.src}, at);
    static_cast<Word*>(p.dst.data)[at[0]] = static_cast<const Word*>(p.src.data)[at[1]];
  }
}

extern "C" __global__ void relayout_strided(const __grid_constant__ Params p) {
  switch (p.word_bytes) {
    case 1: return copy_words<char>(p);
    case 2: return copy_words<short>(p);
    case 4: return copy_words<int>(p);
    case 8: return copy_words<int2>(p);
    default: return copy_words<int4>(p);
  }
}
