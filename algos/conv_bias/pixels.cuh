// Places in a batch of images.
#pragma once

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

__forceinline__ Pixel find_pixel(const Pair& extent, long long index) {
  const long long row = index / extent.w, batch = row / extent.h;
  return {batch, int(row - batch * extent.h), int(index - row * extent.w)};
}

__forceinline__ bool is_inside(const Pair& extent, int h, int w) {
  return unsigned(h) < unsigned(extent.h) && unsigned(w) < unsigned(extent.w);
}

}  // namespace ok
