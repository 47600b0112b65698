// Convolution with one input channel a group. A thread computes RUN neighbouring pixels of a row, in one channel.
// Constants: RUN, IS_DEEP.
#include "problem.cuh"

using namespace ok;

struct Params {
  ConvProblem problem;
  Pair runs;  // of one image
  long long count;
  bool channels_last;  // threads follow the order of memory
  StreamState state;
};

extern "C" __global__ void conv_depthwise(const __grid_constant__ Params params) {
  const ConvProblem& p = params.problem;
  const int channels = p.groups * p.outputs;
  for (long long index = thread_in_grid(); index < params.count; index += threads_in_grid()) {
    Pixel first = find_pixel(params.runs, params.channels_last ? index / channels : index);
    const int channel = (params.channels_last ? index : first.batch) % channels, group = channel / p.outputs;
    first = {params.channels_last ? first.batch : first.batch / channels, first.h, first.w * RUN};

    WholeSum<IS_DEEP> sums[RUN] = {};
    for (int i = 0; i < p.taps.h; ++i) {
      const int h = first.h * p.stride.h - p.pad.h + i * p.dilation.h;
      const Elem* const row = at<Elem>(p.src, {first.batch, h, 0}, group);
      for (int j = 0; j < p.taps.w; ++j) {
        const Sum weight = widened(*element<FilterElem>(p.filter, group, channel - group * p.outputs, 0, i, j));
#pragma unroll
        for (int e = 0; e < RUN; ++e) {
          const int w = min(first.w + e, p.result.w - 1) * p.stride.w - p.pad.w + j * p.dilation.w;
          sums[e] += weight * read_src(p, row + w * p.src.stride[3], is_inside(p.image, h, w));
        }
      }
    }
#pragma unroll
    for (int e = 0; e < RUN; ++e) {
      if (first.w + e < p.result.w) finish(p, sums[e], {first.batch, first.h, first.w + e}, channel, params.state);
    }
  }
}
