// The filter and the image in the form that the wgmma kernel reads; operands.py describes it.
// Constants: FOLD_H, FOLD_W, and FEW_CHANNELS, the channels of a folded image, or 0.
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>
#include "pixels.cuh"

using namespace ok;

// What a byte of a pixel holds. Past the last, `h` is FOLD_H or more if the image is folded.
struct Content {
  int h;
  int w;
  int channel;
};

__forceinline__ Content content_of(int byte) {
  constexpr int CHANNELS = FEW_CHANNELS ? FEW_CHANNELS : 1;
  return FEW_CHANNELS ? Content{byte / CHANNELS / FOLD_W, byte / CHANNELS % FOLD_W, byte % CHANNELS} : Content{0, 0, byte};
}

struct PackParams {
  TensorRef filter;  // [group, output, input, height, width]
  unsigned* packed;
  long long words;
  int inputs;
  int outputs;
  Pair taps;
  int channel_bytes;  // of `packed`: for one output channel, for one row of its taps, and for one tap
  int row_bytes;
  int pixel_bytes;
};

extern "C" __global__ void conv_pack_filter(const __grid_constant__ PackParams p) {
  for (long long word = thread_in_grid(); word < p.words; word += threads_in_grid()) {
    const int row = 4 * word / p.channel_bytes, first = 4 * word % p.channel_bytes, rows = round_up(p.outputs, 64);
    // A thread's accumulators are columns 8j + 2q and the next. This order makes them 16 adjacent channels.
    const int column = row % 64, output = row % rows - column + column % 8 / 2 * 16 + column / 8 * 2 + column % 2;
    const int in_row = first % p.row_bytes;
    unsigned bytes = 0;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const Content content = content_of(in_row % p.pixel_bytes + e);
      const int i = first / p.row_bytes * FOLD_H + content.h, j = in_row / p.pixel_bytes * FOLD_W + content.w;
      if (output < p.outputs && content.h < FOLD_H && content.channel < p.inputs && i < p.taps.h && j < p.taps.w) {
        bytes |= *element<uint8_t>(p.filter, row / rows, output, content.channel, i, j) << 8 * e;
      }
    }
    p.packed[word] = bytes;
  }
}

struct StageParams {
  TensorRef src;  // NHWC
  void* staged;
  long long words;
  int channels;
  Pair image;
  Pair pad;
  Pair extent;  // of `staged`
};

extern "C" __global__ void conv_stage_image(const __grid_constant__ StageParams p) {
  const int words_a_pixel = ceil_div(FEW_CHANNELS ? FEW_CHANNELS * FOLD_H * FOLD_W : p.channels, 16);
  for (long long word = thread_in_grid(); word < p.words; word += threads_in_grid()) {
    const Pixel pixel = find_pixel(p.extent, word / words_a_pixel);
    const int top = pixel.h * FOLD_H - p.pad.h, left = pixel.w * FOLD_W - p.pad.w, first = word % words_a_pixel * 16;
    const uint8_t* const corner = element<uint8_t>(p.src, pixel.batch, top, left);
    unsigned bytes[4] = {};
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      const auto [h, w, channel] = content_of(first + e);
      if (h < FOLD_H && channel < p.channels && is_inside(p.image, top + h, left + w)) {
        bytes[e / 4] |= corner[h * p.src.stride[1] + w * p.src.stride[2] + channel * p.src.stride[3]] << e % 4 * 8;
      }
    }
    static_cast<uint4*>(p.staged)[word] = {bytes[0], bytes[1], bytes[2], bytes[3]};
  }
}
