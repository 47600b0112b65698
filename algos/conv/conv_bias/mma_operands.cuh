// The image in the form that the mma kernel reads; mma_operands.py describes it. A thread writes a word.
#include <oprkit/early_start.cuh>
#include "mma_gather.cuh"

using namespace ok;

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
