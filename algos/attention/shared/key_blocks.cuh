// Which blocks of keys a tile of queries visits, and which of them need masking. In the backward pass for dk and dv the
// roles are swapped: the tile is of keys, and the "keys" here are queries.
#pragma once
#include <oprkit/mma.cuh>
#include "scores.cuh"

namespace ok {

template <int SIZE> struct KeyBlock {
  int first_key;

  __forceinline__ bool starts_before(const KeyRange& keys) const { return keys.begin > first_key; }
  __forceinline__ bool ends_after(const KeyRange& keys) const { return keys.end < first_key + SIZE; }

  // Whether rows that all see these keys need no mask on this block.
  __forceinline__ bool is_full(const KeyRange& seen_by_all) const {
    return seen_by_all.begin <= first_key && first_key + SIZE <= seen_by_all.end;
  }

  template <int FEWER> __forceinline__ KeyBlock<FEWER> front() const { return {first_key}; }
};

// A loop steps a cursor over [first, end), in either direction, and learns a block's keys only from operator[].
// The first block starts at a multiple of ALIGNMENT. Under a window, a small one can save a block.
template <int SIZE, int ALIGNMENT = SIZE> struct KeyBlocks {
  int first;
  int end;

  static __forceinline__ KeyBlocks covering(const KeyRange& keys) {
    return {keys.begin / ALIGNMENT * (ALIGNMENT / UNIT), ceil_div(keys.end, UNIT)};
  }

  __forceinline__ KeyBlock<SIZE> operator[](int at) const { return {at * UNIT}; }
  // The same, in a kernel that may have the ListedBlocks of block_mask.cuh.
  __forceinline__ KeyBlock<SIZE> at(int cursor, const ScoreRules&) const { return (*this)[cursor]; }
  static __forceinline__ int next(int at, int steps = 1) { return at + steps * STEP; }
  static __forceinline__ int previous(int at) { return at - STEP; }
  __forceinline__ int count() const { return ceil_div(end - first, STEP); }
  __forceinline__ int last() const { return end - 1 - (end - 1 - first) % STEP; }
  __forceinline__ bool is_empty() const { return first >= end; }
  __forceinline__ bool covers(int key) const { return key >= first * UNIT && key < next(first, count()) * UNIT; }

  // The blocks for some of the tile's rows, which see only `keys`, or nothing.
  __forceinline__ KeyBlocks within(const KeyRange& keys) const {
    static_assert(ALIGNMENT == SIZE, "a part would start within a block");
    const int begin = min(max(covering(keys).first, first), end);
    return {begin, max(min(covering(keys).end, end), begin)};
  }

  // One of `runs` that are about equally long.
  __forceinline__ KeyBlocks run(int index, int runs) const {
    const unsigned blocks = count();
    return {next(first, blocks * index / runs), min(next(first, blocks * (index + 1) / runs), end)};
  }

  // These three are by a whole warp. The counts are of the blocks that a part's rows skip.
  __forceinline__ KeyBlocks as_uniform() const { return {uniform(first), uniform(end)}; }
  __forceinline__ int count_before(const KeyBlocks& part) const { return part.first - uniform(first); }
  __forceinline__ int count_after(const KeyBlocks& part) const { return uniform(end) - part.end; }

 private:
  static_assert(SIZE % ALIGNMENT == 0);
  // A cursor counts whole blocks if it can, and otherwise keys.
  static constexpr int UNIT = ALIGNMENT == SIZE ? SIZE : 1, STEP = SIZE / UNIT;
};

}  // namespace ok
