// The image in the form that the wgmma kernel reads; wgmma_operands.py describes it.
// Constants: those of folding.cuh, ELEMENT_BYTES, and for strips of floats ROW_PLANES and LAST_ELEMENTS.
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
  long long words;  // without the cut copies
  long long batch;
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

// With zeros after its first LAST_ELEMENTS floats.
__forceinline__ uint4 cut_short(const uint4& word) {
  const auto kept = [](int pair) {
    return LAST_ELEMENTS > 2 * pair + 1 ? ~0u : LAST_ELEMENTS > 2 * pair ? 0xffffu : 0u;
  };
  return {word.x & kept(0), word.y & kept(1), word.z & kept(2), word.w & kept(3)};
}

extern "C" __global__ void conv_stage_image(const __grid_constant__ StageParams p) {
  const int words_a_pixel = ceil_div(FEW_CHANNELS ? FEW_CHANNELS * FOLD_H * FOLD_W : p.channels, WORD);
  const bool is_dense = FEW_CHANNELS && p.src.stride[2] == FEW_CHANNELS && (FEW_CHANNELS == 1 || p.src.stride[3] == 1);
  wait_for_previous_kernel();
  for (long long word = thread_in_grid(); word < p.words; word += threads_in_grid()) {
    const long long index = word / words_a_pixel;
    const Pixel pixel = index >> 32 ? find_pixel(p.extent, index) : find_pixel(p.extent, unsigned(index));
    const int plane = ROW_PLANES > 1 && pixel.batch >= p.batch, first = word % words_a_pixel * WORD;
    const int top = pixel.h * FOLD_H * ROW_PLANES + plane - p.pad.h, left = pixel.w * FOLD_W - p.pad.w;
    const long long batch = pixel.batch - plane * p.batch;
    const bool is_plain =
        is_dense && is_inside(p.image, top, left) && is_inside(p.image, top + FOLD_H - 1, left + FOLD_W - 1);
    const uint4 whole =
        is_plain ? gather_word<true>(p, batch, top, left, first) : gather_word<false>(p, batch, top, left, first);
    static_cast<uint4*>(p.staged)[word] = whole;
    if (LAST_ELEMENTS) static_cast<uint4*>(p.staged)[p.words + word] = cut_short(whole);
  }
}
