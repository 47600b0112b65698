// RelayoutFormat an element at a time, for any strides and scales.
#include <oprkit/params.cuh>

using namespace ok;

struct Params {
  Axes axes;  // padding included
  long long count;
  TensorRef dst;
  TensorRef src;
  TensorRef channel;  // no data: its offset is the channel's number in its group
  TensorRef filter;   // likewise
  long long channels;  // from these numbers on, an element is padding
  long long filters;
  double src_scale;  // these differ only for qint8 and qint32
  double dst_scale;
  int element_bytes;
  bool dst_is_padded;
};

// In double, because a float does not hold every int32.
template <class Elem> __forceinline__ Elem rescale(const Params& p, Elem x) {
  constexpr double LIMIT = 1ULL << (8 * sizeof(Elem) - 1);
  return static_cast<Elem>(fmin(fmax(round(x * p.src_scale / p.dst_scale), -LIMIT), LIMIT - 1));
}

template <class Elem> __forceinline__ void gather(const Params& p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) {
    long long at[4];
    locate_element(p.axes, index, {&p.dst, &p.src, &p.channel, &p.filter}, at);
    if (at[2] < p.channels && at[3] < p.filters) {
      const Elem x = static_cast<const Elem*>(p.src.data)[at[1]];
      static_cast<Elem*>(p.dst.data)[at[0]] = p.src_scale == p.dst_scale ? x : rescale(p, x);
    } else if (p.dst_is_padded) {
      static_cast<Elem*>(p.dst.data)[at[0]] = 0;
    }
  }
}

extern "C" __global__ void relayout_format_gather(const __grid_constant__ Params p) {
  switch (p.element_bytes) {
    case 1: return gather<signed char>(p);
    case 2: return gather<short>(p);
    case 4: return gather<int>(p);
    default: return gather<long long>(p);
  }
}
