// Sums of a filter's weights, which correct a sum of products for the zero point of src. tap_sums.py describes them.
#pragma once
#include "problem.cuh"

namespace ok {

// How many numbers of taps each edge of the image can cut off a window, counting none.
struct Cuts {
  int top;
  int bottom;
  int left;
  int right;
};

__forceinline__ int count_borders(const Cuts& cuts) { return cuts.top * cuts.bottom * cuts.left * cuts.right; }

struct TapSums {
  int* sums;  // [border, channel], or null without a zero point
  int pitch;
  int channels_a_group;
  Cuts cuts;
  Divisor down;  // the dilations
  Divisor across;
  Pair overhang;  // how much larger a window is than the image; usually negative
};

// The taps that lie `beyond` pixels or more past an edge.
template <bool MAY_DILATE> __forceinline__ int count_cut(int beyond, const Divisor& dilation, int choices) {
  return max(min(MAY_DILATE && beyond > 0 ? divide(beyond - 1, dilation).whole + 1 : beyond, choices - 1), 0);
}

// The row of the table for a pixel of dst. It is 0 for one whose window is inside the image.
template <bool MAY_DILATE = true>
__forceinline__ int find_border(const ConvProblem& p, const TapSums& table, int h, int w) {
  const int top = p.pad.h - h * p.stride.h, bottom = table.overhang.h - top;
  const int left = p.pad.w - w * p.stride.w, right = table.overhang.w - left;
  const auto cut = count_cut<MAY_DILATE>;
  const Cuts& cuts = table.cuts;
  const int rows = cut(top, table.down, cuts.top) * cuts.bottom + cut(bottom, table.down, cuts.bottom);
  return (rows * cuts.left + cut(left, table.across, cuts.left)) * cuts.right + cut(right, table.across, cuts.right);
}

__forceinline__ const int* sums_of(const TapSums& table, int border, int group, int output) {
  return table.sums + (border * table.pitch + group * table.channels_a_group + output);
}

// What to add to a sum over stored values, if its padding was real zero.
__forceinline__ int offset_of_sum(const ConvProblem& p, const TapSums& table, int group, int output) {
  return IS_QUANTIZED && table.sums ? -p.zero_point * *sums_of(table, 0, group, output) : 0;
}

// Integers that wrap around, as a corrected sum is right modulo 2^32 whatever its parts reach.
__forceinline__ int wrapped_sum(int a, int b) { return unsigned(a) + unsigned(b); }

}  // namespace ok
