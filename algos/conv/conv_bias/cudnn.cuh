// The epilogue after cuDNN's plain convolution. Constants: StoredSum.
#include "problem.cuh"

using namespace ok;

struct Params {
  ConvProblem problem;
  const void* sums;  // dense, in the format of dst
  bool channels_last;
  StreamState state;
};

extern "C" __global__ void conv_finish_sums(const __grid_constant__ Params params) {
  const ConvProblem& p = params.problem;
  const int channels = p.groups * p.outputs;
  for (long long index = thread_in_grid(); index < p.pixels * channels; index += threads_in_grid()) {
    Pixel pixel = find_pixel(p.result, params.channels_last ? index / channels : index);
    const int channel = (params.channels_last ? index : pixel.batch) % channels;
    if (!params.channels_last) pixel.batch /= channels;
    finish(p, Sum(to_float(static_cast<const StoredSum*>(params.sums)[index])), pixel, channel, params.state);
  }
}
