// The filter and the image in the form that the mma kernel reads; mma_operands.py describes it. A thread writes a word.
#include <oprkit/early_start.cuh>
#include "mma_gather.cuh"

using namespace ok;

struct PackParams {
  TensorRef filter;  // as in ConvProblem
  uint4* packed;
  int words;
  int inputs;  // of one group before merging, as are the outputs
  Divisor outputs;
  Divisor merged;
  Pair taps;
  Divisor words_a_channel;  // of `packed`, as are the next two
  Divisor words_a_tap;
  Divisor taps_a_row;
};

extern "C" __global__ void conv_mma_pack_filter(const __grid_constant__ PackParams p) {
  constexpr int BYTES = bytes_of<Elem>;
  wait_for_previous_kernel();
  if (thread_in_grid() >= p.words) return;
  const auto [channel, word] = divide(thread_in_grid(), p.words_a_channel);
  const auto [group, output] = divide(channel, p.outputs);
  const auto [tap, part] = divide(word, p.words_a_tap);
  const auto [row, column] = divide(tap, p.taps_a_row);
  const int first_input = divide(group, p.merged).rest * p.inputs;
  unsigned bits[4] = {};
#pragma unroll
  for (int e = 0; e < elements_a_word<Elem>; ++e) {
    const Content content = content_of(part * elements_a_word<Elem> + e);
    const int i = row * FOLD_H + content.h, j = column * FOLD_W + content.w;
    const unsigned input = content.channel - first_input;
    if (content.h < FOLD_H && input < p.inputs && is_inside(p.taps, i, j)) {
      const unsigned weight = *element<Unsigned<BYTES>>(p.filter, group, output, input / LANES, i, j, input % LANES);
      bits[e * BYTES / 4] |= weight << e * BYTES % 4 * 8;
    }
  }
  p.packed[thread_in_grid()] = {bits[0], bits[1], bits[2], bits[3]};
}

struct StageParams {
  Source source;
  uint4* staged;
  Walk walk;  // over `staged`
  Divisor words_a_pixel;
  Divisor words_a_tap;
  Divisor pixels;
};

// The copy of a packed format is [word, pixel], and that of NHWC [pixel, word]. So a warp reads adjacent bytes too.
extern "C" __global__ void conv_mma_stage_image(const __grid_constant__ StageParams p) {
  wait_for_previous_kernel();
  if (thread_in_grid() >= p.walk.pixels * p.words_a_pixel.value) return;
  const auto [outer, inner] = divide(thread_in_grid(), LANES > 1 ? p.pixels : p.words_a_pixel);
  const Pixel pixel = find_pixel(p.walk, LANES > 1 ? inner : outer);
  const auto [group, part] = divide(LANES > 1 ? outer : inner, p.words_a_tap);
  // A constant `part` lets the compiler work out which pixel each element of a folded word comes from.
  constexpr bool IS_ONE_WORD = FEW_CHANNELS && FEW_CHANNELS * FOLD_H * FOLD_W <= elements_a_word<Elem>;
  p.staged[thread_in_grid()] = gather_word(p.source, pixel, group, IS_ONE_WORD ? 0 : part);
}
