// From the image and the filter to the mma kernel's stages.
// Constants: GATHERS, and FILLS_PADDING, if that is not zero bytes.
#pragma once
#include "mma_gather.cuh"
#include "mma_tiles.cuh"

namespace ok {

// In words, and modulo 2^32: the offset of a word that exists fits an int.
struct WordStrides {
  unsigned batch;
  unsigned row;
  unsigned column;
  unsigned pair;  // of words, as NCHW32 has two side by side
  unsigned word;
};

// A sum runs over the taps, and within a tap over the words of its group's channels.
struct Operands {
  const uint4* filter;  // [output channel, word of the sum]
  const uint4* image;
  WordStrides strides;
  Source source;  // with GATHERS, its image is read in place of the last two
  Pair extent;
  Pair pad;
  Pair stride;
  Pair dilation;
  Divisor taps_a_row;
  Divisor words_a_tap;
  int words;
};

// Without a branch, which would keep the compiler from spreading the copies among the products.
__forceinline__ void copy_or_fill(uint4* target, const uint4* source, bool copies, unsigned fill) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; @!p st.shared.v4.b32 [%0], "
      "{%3, %3, %3, %3}; }" ::"r"(shared_address(target)),
      "l"(source), "r"(int(copies)), "r"(fill)
      : "memory");
}

// A thread copies the same word of several rows, so it finds that word's tap once a step.
class Loader {
  static constexpr int APART = THREADS / STEP_WORDS, PIXELS = BLOCK_PIXELS / APART, COLUMNS = BLOCK_CHANNELS / APART;
  static_assert(APART % 8 == 0 && BLOCK_PIXELS % APART == 0 && BLOCK_CHANNELS % APART == 0);

 public:
  // Rows past the last pixel or channel repeat it, and the epilogue drops them.
  __forceinline__ Loader(const Operands& operands, const Walk& walk, const Block& block)
      : in_(operands), group_(block.group) {
    const int row = threadIdx.x / STEP_WORDS;
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
      const auto [batch, h, w] = find_pixel(walk, min(block.first_pixel + row + i * APART, walk.pixels - 1));
      corners_[i] = {kept(h * in_.stride.h - in_.pad.h), kept(w * in_.stride.w - in_.pad.w)};
      windows_[i] = kept(GATHERS ? int(batch) : int(batch) * in_.strides.batch + offset_of(corners_[i]));
    }
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {
      columns_[j] =
          kept((block.first_channel + min(channel_of_column<RUN>(row + j * APART), block.channels - 1)) * in_.words);
    }
  }

  // Padding is real zero. Past the end of the sum, the filter is zeros.
  __forceinline__ void load(Stage& stage, int step) const {
    const int place = place_in_tile(threadIdx.x / STEP_WORDS, threadIdx.x % STEP_WORDS);
    const int word = step * STEP_WORDS + threadIdx.x % STEP_WORDS;
    const bool is_term = word < in_.words;
    const auto [tap, part] = divide(min(word, in_.words - 1), in_.words_a_tap);
    const auto [down, across] = divide(tap, in_.taps_a_row);
    const Pair shift{down * in_.dilation.h, across * in_.dilation.w}, extent{is_term ? in_.extent.h : 0, in_.extent.w};
    const unsigned in_pixel = group_ * in_.words_a_tap.value + part;
    const unsigned offset = offset_of(shift) + in_pixel / 2 * in_.strides.pair + in_pixel % 2 * in_.strides.word;
    const uint4 padding{in_.source.padding, in_.source.padding, in_.source.padding, in_.source.padding};
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
      uint4* const target = stage.image + place + i * THREADS;
      const int h = corners_[i].h + shift.h, w = corners_[i].w + shift.w;
      if constexpr (GATHERS) {
        *target = is_inside(extent, h, w) ? gather_word(in_.source, {windows_[i], h, w}, group_, part) : padding;
      } else if constexpr (FILLS_PADDING) {
        copy_or_fill(target, in_.image + int(windows_[i] + offset), is_inside(extent, h, w), padding.x);
      } else {
        copy_async(target, in_.image + int(windows_[i] + offset), is_inside(extent, h, w));
      }
    }
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {
      copy_async(stage.filter + place + j * THREADS, in_.filter + (columns_[j] + word), is_term);
    }
  }

 private:
  // The compiler would otherwise work it out again in every step.
  static __forceinline__ int kept(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  __forceinline__ unsigned offset_of(const Pair& at) const {
    return at.h * in_.strides.row + at.w * in_.strides.column;
  }

  const Operands& in_;
  const int group_;
  Pair corners_[PIXELS];      // the top left of each pixel's window
  unsigned windows_[PIXELS];  // its offset, or with GATHERS its place in the batch
  unsigned columns_[COLUMNS];
};

}  // namespace ok
