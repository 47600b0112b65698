// The passes before and after cuDNN's plain convolution. Constants: StoredSum.
#include "tap_sums.cuh"

using namespace ok;

struct SignParams {
  const quint8_t* src;  // dense and aligned, as is the copy
  quint8_t* copy;
  long long count;
};

// uint8 as int8, each 128 less.
extern "C" __global__ void conv_sign_bytes(const __grid_constant__ SignParams p) {
  for (long long word = thread_in_grid(); word < p.count / 16; word += threads_in_grid()) {
    auto run = Run<quint8_t, 16>::from(p.src + 16 * word);
    for (unsigned& bits : run.bits) bits ^= TO_UNSIGNED<qint8_t>;
    run.store(p.copy + 16 * word);
  }
  if (const long long index = p.count / 16 * 16 + thread_in_grid(); index < p.count) {
    p.copy[index] = p.src[index] ^ 0x80;
  }
}

struct Params {
  ConvProblem problem;
  const void* sums;  // dense, in the format of dst
  TapSums tap_sums;
  bool channels_last;
  StreamState state;
};

// What to add to a sum over signed bytes, whose padding was zero bytes.
__forceinline__ int correction(const ConvProblem& p, const TapSums& table, const Pixel& pixel, int channel) {
  if (!IS_QUANTIZED || !table.sums) return 0;
  const int border = find_border(p, table, pixel.h, pixel.w), zero_point = p.zero_point - 128 * is_same<Elem, quint8_t>;
  return zero_point * ((border ? *sums_of(table, border, 0, channel) : 0) - *sums_of(table, 0, 0, channel));
}

extern "C" __global__ void conv_finish_sums(const __grid_constant__ Params params) {
  const ConvProblem& p = params.problem;
  const int channels = p.groups * p.outputs;
  for (long long index = thread_in_grid(); index < p.pixels * channels; index += threads_in_grid()) {
    Pixel pixel = find_pixel(p.result, params.channels_last ? index / channels : index);
    const int channel = (params.channels_last ? index : pixel.batch) % channels;
    if (!params.channels_last) pixel.batch /= channels;
    const Sum sum = to_float(static_cast<const StoredSum*>(params.sums)[index]);
    finish(p, sum + correction(p, params.tap_sums, pixel, channel), pixel, channel, params.state);
  }
}
