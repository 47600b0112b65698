// RelayoutFormat an element at a time, for any strides and scales.
#include <oprkit/params.cuh>

using namespace ok;

// What a dtype stores. Only a quantised integer's fields ever differ between src and dst.
struct Encoding {
  double scale;
  int zero_point;
  bool is_unsigned;
};

struct Params {
  Axes axes;  // padding included
  long long count;
  TensorRef dst;
  TensorRef src;
  TensorRef channel;   // no data: its offset is the channel's number in its group
  TensorRef filter;    // likewise
  long long channels;  // from these numbers on, an element is padding
  long long filters;
  Encoding source;
  Encoding target;
  bool rescales;
  int element_bytes;
  bool dst_is_padded;
};

// In double, because a float does not hold every int32.
template <class Elem> __forceinline__ Elem rescale(const Params& p, Elem x) {
  constexpr double LIMIT = 1ULL << (8 * sizeof(Elem) - 1);
  const double stored = p.source.is_unsigned ? x & 0xff : x, lowest = p.target.is_unsigned ? 0 : -LIMIT;
  const double steps = round((stored - p.source.zero_point) * p.source.scale / p.target.scale) + p.target.zero_point;
  return static_cast<long long>(fmin(fmax(steps, lowest), lowest + 2 * LIMIT - 1));
}

template <class Elem> __forceinline__ void gather(const Params& p) {
  for (long long index = thread_in_grid(); index < p.count; index += threads_in_grid()) {
    long long at[4];
    locate_element(p.axes, index, {&p.dst, &p.src, &p.channel, &p.filter}, at);
    if (at[2] < p.channels && at[3] < p.filters) {
      const Elem x = static_cast<const Elem*>(p.src.data)[at[1]];
      static_cast<Elem*>(p.dst.data)[at[0]] = p.rescales ? rescale(p, x) : x;
    } else if (p.dst_is_padded) {
      static_cast<Elem*>(p.dst.data)[at[0]] = p.target.zero_point;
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
