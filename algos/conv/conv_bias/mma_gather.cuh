// Words of an image that does not have them in memory. Constants: SRC_PIECE, the channels that one load takes.
#pragma once
#include "folding.cuh"
#include "problem.cuh"

namespace ok {

struct Source {
  TensorRef src;
  Pair image;
  Pair pad;          // that a folded image includes
  int inputs;        // of one group
  unsigned padding;  // as in ConvProblem
};

// Word `part` of a group's channels at one pixel, which is a folded pixel if the image is. Real zeros fill it up.
__forceinline__ uint4 gather_word(const Source& source, const Pixel& pixel, int group, int part) {
  constexpr int BYTES = SRC_PIECE * bytes_of<Elem>;
  static_assert(BYTES <= 4);
  unsigned bits[4] = {};
#pragma unroll
  for (int i = 0; i < 16 / BYTES; ++i) {
    const auto [h, w, channel] = content_of(part * elements_a_word<Elem> + i * SRC_PIECE);
    const Pixel from{pixel.batch, pixel.h * FOLD_H + h - source.pad.h, pixel.w * FOLD_W + w - source.pad.w};
    Unsigned<BYTES> piece = source.padding;
    if (h < FOLD_H && channel < source.inputs && is_inside(source.image, from.h, from.w)) {
      piece = *reinterpret_cast<const Unsigned<BYTES>*>(at<Elem>(source.src, from, group * source.inputs + channel));
    }
    bits[i * BYTES / 4] |= unsigned(piece) << i * BYTES % 4 * 8;
  }
  return {bits[0], bits[1], bits[2], bits[3]};
}

}  // namespace ok
