// The dropout rule: a function of seed, offset, plane, row and column. dropout.py is the same in NumPy.
#pragma once
#include <oprkit/params.cuh>

namespace ok {

struct DropoutRule {
  TensorRef state;     // seed and offset; null without dropout
  unsigned threshold;  // on the 16 high bits of a word
  float keep_scale;
};

// `keeps_in_block` takes squares of this side, whose corners must be at multiples of it.
constexpr int DROPOUT_BLOCK = 16;

__forceinline__ unsigned long long splitmix64(unsigned long long x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The mask of one plane. A draw covers two rows by two columns, each pair 8 apart: one thread of an MMA holds those
// four, whether or not the plane is transposed.
class DropoutMask {
 public:
  DropoutMask() = default;

  __forceinline__ DropoutMask(const DropoutRule& rule, long long plane) {
    const unsigned long long seed = *element<long long>(rule.state, 0), offset = *element<long long>(rule.state, 1);
    salt_ = splitmix64(splitmix64(splitmix64(seed) ^ offset) ^ plane);
  }

  // Philox2x32-10 under the key 0.
  __forceinline__ uint2 draw(int row, int column) const {
    uint2 words{unsigned(salt_) ^ (row | 8), unsigned(salt_ >> 32) ^ (column | 8)};
#pragma unroll
    for (unsigned round = 0; round < 10; ++round) {
      const unsigned long long product = 0xd256d193ull * words.x;
      words = {unsigned(product >> 32) ^ words.y ^ round * 0x9e3779b9u, unsigned(product)};
    }
    return words;
  }

  static __forceinline__ bool keeps(const DropoutRule& rule, uint2 drawn, bool second_row, bool second_column) {
    const unsigned word = second_row ? drawn.y : drawn.x;
    return (second_column ? word : word << 16) >= rule.threshold;
  }

  __forceinline__ float factor(const DropoutRule& rule, int row, int column) const {
    return keeps(rule, draw(row, column), row & 8, column & 8) ? rule.keep_scale : 0.f;
  }

  // For the eight accumulators that a thread has of a block, the first of which is at (row, column).
  // With TRANSPOSED, the accumulators' rows are the plane's columns.
  template <bool TRANSPOSED>
  __forceinline__ void keeps_in_block(bool (&kept)[8], const DropoutRule& rule, int row, int column) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool lower = e / 2 % 2, right = e / 4;
      kept[e] = TRANSPOSED ? keeps(rule, draw(column + e % 2, row), right, lower)
                           : keeps(rule, draw(row, column + e % 2), lower, right);
    }
  }

 private:
  unsigned long long salt_;
};

}  // namespace ok
