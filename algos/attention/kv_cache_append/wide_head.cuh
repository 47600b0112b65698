// A new token's head in the registers of a group of lanes, eight adjacent channels each. It gives the bytes of
// bias_and_rotate with loads and stores of whole runs. Every row is dense and aligned to a run, and whole runs rotate.
// Constants: LANES.
#pragma once
#include "../shared/runs.cuh"
#include "../shared/scaled_append.cuh"

namespace ok {

template <int SIZE> class WideHead {
 public:
  __forceinline__ WideHead(const TokenSource& source, const Rotary& rotary, const NewToken& token, int head)
      : token_(token) {
    static_assert(SIZE % WIDTH == 0 && SIZE <= LANES * WIDTH);
    // Lanes past the head's end repeat its last run, and store nothing.
    const int first = min(first_channel(), SIZE - WIDTH);
    load_biased(values_, source, head, first);
    if (token.position >= 0 && first < 2 * rotary.pairs) {
      rotary.interleaved ? rotate_neighbours(rotary, first) : rotate_halves(source, rotary, head, first);
    }
#pragma unroll
    for (float& value : values_) value = is_lost(token) ? not_a_number() : value;
  }

  // The channels are adjacent.
  __forceinline__ void store(Elem* channels, long long) const {
    if (first_channel() < SIZE) {
      store_run(channels + first_channel(), values_, [](float x) { return from_float<Elem>(x); });
    }
  }

  template <class Stored, int KIND> __forceinline__ void store(const HeadTarget<Stored, KIND>& target) const {
    const float divisor = target.settle_divisor(token_, first_channel() == 0, [&] {
      float largest = 0.f;
#pragma unroll
      for (const float value : values_) largest = fmaxf(largest, fabsf(value));
      return group_max<LANES>(largest);
    });
    const auto convert = [&](float x) { return quantize<Stored>(x, divisor); };
    if (first_channel() < SIZE) store_run(target.channels + first_channel(), values_, convert);
  }

 private:
  static constexpr int WIDTH = 8;

  static __forceinline__ int first_channel() { return threadIdx.x % LANES * WIDTH; }

  static __forceinline__ float turned(float own, float other, float cos, float sin, bool is_second) {
    return __fadd_rn(__fmul_rn(own, cos), __fmul_rn(other, is_second ? sin : -sin));
  }

  __forceinline__ void load_biased(float (&values)[WIDTH], const TokenSource& source, int head, int first) const {
    load_run(values, element<Elem>(source.tokens, token_.batch, token_.row, head) + first);
    if (!source.bias.data) return;
    float addends[WIDTH];
    load_run(addends, element<Elem>(source.bias, head) + first);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = __fadd_rn(values[i], addends[i]);
  }

  template <int PAIRS>
  __forceinline__ void load_angles(float (&cos)[PAIRS], float (&sin)[PAIRS], const Rotary& rotary,
                                   int first_pair) const {
    load_run(cos, element<RotaryElem>(rotary.cos, token_.position) + first_pair);
    load_run(sin, element<RotaryElem>(rotary.sin, token_.position) + first_pair);
  }

  __forceinline__ void rotate_neighbours(const Rotary& rotary, int first) {
    float cos[WIDTH / 2], sin[WIDTH / 2];
    load_angles(cos, sin, rotary, first / 2);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) {
      const float a = values_[2 * i], b = values_[2 * i + 1];
      values_[2 * i] = turned(a, b, cos[i], sin[i], false), values_[2 * i + 1] = turned(b, a, cos[i], sin[i], true);
    }
  }

  __forceinline__ void rotate_halves(const TokenSource& source, const Rotary& rotary, int head, int first) {
    const bool is_second = first >= rotary.pairs;
    float others[WIDTH], cos[WIDTH], sin[WIDTH];
    load_angles(cos, sin, rotary, is_second ? first - rotary.pairs : first);
    load_biased(others, source, head, is_second ? first - rotary.pairs : first + rotary.pairs);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values_[i] = turned(values_[i], others[i], cos[i], sin[i], is_second);
  }

  const NewToken token_;
  float values_[WIDTH];
};

}  // namespace ok
