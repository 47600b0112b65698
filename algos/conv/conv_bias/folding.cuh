// A folded image has FOLD_H by FOLD_W pixels of FEW_CHANNELS each as one pixel. FEW_CHANNELS is 0 for any other.
#pragma once
#include <oprkit/numeric.cuh>

namespace ok {

// What an element of a pixel holds. Past the last, `h` is FOLD_H or more if the image is folded.
struct Content {
  int h;
  int w;
  int channel;
};

__forceinline__ Content content_of(int index) {
  constexpr int CHANNELS = FEW_CHANNELS ? FEW_CHANNELS : 1;
  return FEW_CHANNELS ? Content{index / CHANNELS / FOLD_W, index / CHANNELS % FOLD_W, index % CHANNELS}
                      : Content{0, 0, index};
}

}  // namespace ok
