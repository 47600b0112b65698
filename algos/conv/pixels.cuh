// Places in a batch of images.
#pragma once
#include <oprkit/divisor.cuh>

namespace ok {

struct Pair {
  int h;
  int w;
};

struct Pixel {
  long long batch;
  int h;
  int w;
};

// Much faster where an unsigned can hold the index.
template <class Index> __forceinline__ Pixel find_pixel(const Pair& extent, Index index) {
  const Index row = index / extent.w, batch = row / extent.h;
  return {static_cast<long long>(batch), int(row - batch * extent.h), int(index - row * extent.w)};
}

// The pixels that a kernel's tiles run over.
struct Walk {
  Divisor height;
  Divisor width;
  int pixels;
};

__forceinline__ Pixel find_pixel(const Walk& walk, int index) {
  const auto [row, w] = divide(index, walk.width);
  const auto [batch, h] = divide(row, walk.height);
  return {batch, h, w};
}

__forceinline__ bool is_inside(const Pair& extent, int h, int w) {
  return unsigned(h) < unsigned(extent.h) && unsigned(w) < unsigned(extent.w);
}

}  // namespace ok
