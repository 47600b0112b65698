// The filter and the image in the form that the wgmma kernel reads; operands.py describes it.
// Constants: FOLD_H, FOLD_W, and FEW_CHANNELS, the channels of a folded image, or 0.
#include <oprkit/early_start.cuh>
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>
#include "folding.cuh"
#include "pixels.cuh"

using namespace ok;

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

// One word of the staged image. IS_PLAIN says that all its pixels are inside the image, and adjacent along a row.
template <bool IS_PLAIN> __forceinline__ uint4 gather_word(const StageParams& p, long long batch, int top, int left, int first) {
  const uint8_t* const corner = element<uint8_t>(p.src, batch, top, left);
  unsigned bytes[4] = {};
#pragma unroll
  for (int e = 0; e < 16; ++e) {
    const auto [h, w, channel] = content_of(first + e);
    const long long in_row = IS_PLAIN ? w * FEW_CHANNELS + channel : w * p.src.stride[2] + channel * p.src.stride[3];
    if (h < FOLD_H && (IS_PLAIN || (channel < p.channels && is_inside(p.image, top + h, left + w)))) {
      bytes[e / 4] |= corner[h * p.src.stride[1] + in_row] << e % 4 * 8;
    }
  }
  return {bytes[0], bytes[1], bytes[2], bytes[3]};
}

extern "C" __global__ void conv_stage_image(const __grid_constant__ StageParams p) {
  const int words_a_pixel = ceil_div(FEW_CHANNELS ? FEW_CHANNELS * FOLD_H * FOLD_W : p.channels, 16);
  const bool is_dense = FEW_CHANNELS && p.src.stride[2] == FEW_CHANNELS && (FEW_CHANNELS == 1 || p.src.stride[3] == 1);
  wait_for_previous_kernel();
  for (long long word = thread_in_grid(); word < p.words; word += threads_in_grid()) {
    const long long index = word / words_a_pixel;
    const Pixel pixel = index >> 32 ? find_pixel(p.extent, index) : find_pixel(p.extent, unsigned(index));
    const int top = pixel.h * FOLD_H - p.pad.h, left = pixel.w * FOLD_W - p.pad.w, first = word % words_a_pixel * 16;
    const bool is_plain = is_dense && is_inside(p.image, top, left) && is_inside(p.image, top + FOLD_H - 1, left + FOLD_W - 1);
    static_cast<uint4*>(p.staged)[word] = is_plain ? gather_word<true>(p, pixel.batch, top, left, first)
                                                   : gather_word<false>(p, pixel.batch, top, left, first);
  }
}
