// The image in the form that the wgmma kernel reads; wgmma_operands.py describes it.
// Constants: those of folding.cuh, and ELEMENT_BYTES.
#include <oprkit/early_start.cuh>
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>
#include "folding.cuh"
#include "../pixels.cuh"

using namespace ok;

using Bits = Unsigned<ELEMENT_BYTES>;
constexpr int WORD = elements_a_word<Bits>;

struct StageParams {
  TensorRef src;  // NHWC
  void* staged;
  long long words;
  int channels;
  Pair image;
  Pair pad;
  Pair extent;       // of `staged`
  unsigned padding;  // real zero, as src stores it
};

// One word of the staged image. IS_PLAIN says that all its pixels are inside the image, and adjacent along a row.
template <bool IS_PLAIN>
__forceinline__ uint4 gather_word(const StageParams& p, long long batch, int top, int left, int first) {
  const Bits* const corner = element<Bits>(p.src, batch, top, left);
  unsigned bytes[4] = {};
#pragma unroll
  for (int e = 0; e < WORD; ++e) {
    const auto [h, w, channel] = content_of(first + e);
    const long long in_row = IS_PLAIN ? w * FEW_CHANNELS + channel : w * p.src.stride[2] + channel * p.src.stride[3];
    const bool exists = IS_PLAIN || (channel < p.channels && is_inside(p.image, top + h, left + w));
    if (h < FOLD_H) {
      bytes[e * ELEMENT_BYTES / 4] |= unsigned(exists ? corner[h * p.src.stride[1] + in_row] : Bits(p.padding))
                                      << e * ELEMENT_BYTES % 4 * 8;
    }
  }
  return {bytes[0], bytes[1], bytes[2], bytes[3]};
}

extern "C" __global__ void conv_stage_image(const __grid_constant__ StageParams p) {
  const int words_a_pixel = ceil_div(FEW_CHANNELS ? FEW_CHANNELS * FOLD_H * FOLD_W : p.channels, WORD);
  const bool is_dense = FEW_CHANNELS && p.src.stride[2] == FEW_CHANNELS && (FEW_CHANNELS == 1 || p.src.stride[3] == 1);
  wait_for_previous_kernel();
  for (long long word = thread_in_grid(); word < p.words; word += threads_in_grid()) {
    const long long index = word / words_a_pixel;
    const Pixel pixel = index >> 32 ? find_pixel(p.extent, index) : find_pixel(p.extent, unsigned(index));
    const int top = pixel.h * FOLD_H - p.pad.h, left = pixel.w * FOLD_W - p.pad.w, first = word % words_a_pixel * WORD;
    const bool is_plain =
        is_dense && is_inside(p.image, top, left) && is_inside(p.image, top + FOLD_H - 1, left + FOLD_W - 1);
    static_cast<uint4*>(p.staged)[word] = is_plain ? gather_word<true>(p, pixel.batch, top, left, first)
                                                   : gather_word<false>(p, pixel.batch, top, left, first);
  }
}
