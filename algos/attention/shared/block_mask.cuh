// A block mask: for each tile of 128 rows, the list of the blocks of 128 columns that show it anything, in ascending
// order. Rows are queries, and in a second set of lists keys. An entry has a block's index and its slot of bits, unless
// the block is full. When the slots run out, a kernel works out the other blocks' bits as it meets them. A caller may
// bring the lists, so nothing that is read from them leads out of bounds.
// Constants: MAY_LACK_BITS, and LISTS_BIAS: whether `bias` is a mask that went into the lists.
#pragma once
#include "fragments.cuh"
#include "sequences.cuh"

namespace ok {

constexpr int MASK_SIDE = 128;
constexpr int FULL_BLOCK = -1, BLOCK_WITHOUT_BITS = -2, HIDDEN_BLOCK = -3;

// A row's bits are in four words, each with the columns of one of the row's four threads, in their order.
constexpr int WORDS_A_ROW = 4, WORDS_A_SLOT = WORDS_A_ROW * MASK_SIDE;
constexpr int column_of_bit(int word, int bit) { return bit / 2 * 8 + 2 * word + bit % 2; }

// For the columns from `begin` to before `end`, which count from the block's first.
__forceinline__ unsigned bits_of_span(int word, int begin, int end) {
  const auto bits_below = [&](int column) {
    const int past = min(max(column - 2 * word, 0), MASK_SIDE);
    return __funnelshift_lc(~0u, 0u, past / 8 * 2 + min(past % 8, 2));
  };
  return bits_below(end) & ~bits_below(begin);
}

// All the masks but those of `query.visible`. The query and the key must exist.
__forceinline__ bool masks_show(const ScoreRules& rules, const Query& query, int key) {
  const bool bias_shows = !LISTS_BIAS || *element<bool>(rules.bias, query.batch, query.head, query.index, key);
  return bias_shows & ScorePolicy::mask_mod_shows(rules, query, key);
}

// The number of a sequence's first tile. Packed ones are numbered as in `find_tile`.
__forceinline__ int first_tile(const BlockLists& lists, const Sequences& all, int batch, int head, int start) {
  return head * lists.tiles_a_head + (all.packed ? start / MASK_SIDE + batch : batch * lists.tiles_a_sequence);
}

// The tile to run in place of the one at `first_row`, so that a sequence's longest tiles come first.
__forceinline__ int reordered(const BlockLists& lists, int first_tile, int first_row, int rows) {
  if (first_row >= rows) return first_row;
  return min(unsigned(lists.order[first_tile + first_row / MASK_SIDE]), unsigned(rows - 1) / MASK_SIDE) * MASK_SIDE;
}

template <int SIZE> struct ListedBlock : KeyBlock<SIZE> {
  int slot;

  template <int FEWER> __forceinline__ ListedBlock<FEWER> front() const { return {{this->first_key}, slot}; }
};

// KeyBlocks for a list. The cursor counts through all the lists, in blocks of SIZE.
template <int SIZE> struct ListedBlocks : KeyBlocks<SIZE> {
  static_assert(MASK_SIDE % SIZE == 0);
  static constexpr int PARTS = MASK_SIDE / SIZE;

  // Of the tile that has `row`.
  static __forceinline__ ListedBlocks of(const BlockLists& lists, int first_tile, int row, int rows) {
    if (row >= rows) return {{0, 0}};
    const int tile = first_tile + row / MASK_SIDE, start = tile * lists.capacity;
    return {{start * PARTS, (start + int(min(unsigned(lists.counts[tile]), unsigned(lists.capacity)))) * PARTS}};
  }

  __forceinline__ ListedBlock<SIZE> at(int cursor, const ScoreRules& rules) const {
    const BlockLists& lists = rules.lists;
    const int2 entry = reinterpret_cast<const int2*>(lists.entries)[unsigned(cursor) / PARTS];
    const int block = min(unsigned(entry.x), unsigned(lists.capacity - 1));
    return {{block * MASK_SIDE + int(unsigned(cursor) % PARTS) * SIZE}, entry.y};
  }

  KeyBlock<SIZE> operator[](int) const = delete;
  __forceinline__ ListedBlocks within(const KeyRange& keys) const {
    return {{this->first, keys.end ? this->end : this->first}};
  }
  __forceinline__ ListedBlocks run(int index, int runs) const { return {KeyBlocks<SIZE>::run(index, runs)}; }
  __forceinline__ ListedBlocks as_uniform() const { return {KeyBlocks<SIZE>::as_uniform()}; }
};

// What a kernel's tiles visit.
template <int SIZE, int ALIGNMENT = SIZE>
using VisitedBlocks = Choose<HAS_BLOCK_MASK, ListedBlocks<SIZE>, KeyBlocks<SIZE, ALIGNMENT>>;

// Those of the tile that has `row`, or without a block mask those that cover `seen`.
template <class Blocks>
__forceinline__ Blocks find_blocks(const ScoreRules& rules, const Sequences& all, int batch, int head,
                                   const Sequence& rows, int row, const KeyRange& seen) {
  if constexpr (HAS_BLOCK_MASK) {
    return Blocks::of(rules.lists, first_tile(rules.lists, all, batch, head, rows.start), row, rows.length);
  } else {
    return Blocks::covering(seen);
  }
}

// By a whole warp, some time before the block is used.
template <int SIZE> __forceinline__ void prefetch_bits(const ScoreRules&, KeyBlock<SIZE>) {}
template <int SIZE> __forceinline__ void prefetch_bits(const ScoreRules& rules, ListedBlock<SIZE> block) {
  if (unsigned(block.slot) >= unsigned(rules.lists.slots) || threadIdx.x % 32 >= WORDS_A_SLOT / 32) return;
  asm volatile(
      "prefetch.global.L1 [%0];" ::"l"(rules.lists.bits + size_t(block.slot) * WORDS_A_SLOT + threadIdx.x % 32 * 32));
}

// Which of a thread's accumulators on one block are shown. By whole warps.
class ShownScores {
 public:
  // `shows(row, column)` is for a block without bits, and may be asked about columns past the end.
  template <int SIZE, class Shows> __forceinline__ void load(const ScoreRules&, KeyBlock<SIZE>, int, int, Shows) {}

  template <int SIZE, class Shows>
  __forceinline__ void load(const ScoreRules& rules, ListedBlock<SIZE> block, int upper_row, int lower_row,
                            Shows shows) {
    const int word = threadIdx.x % 4;
    hides_ = __any_sync(WHOLE_WARP, block.slot != FULL_BLOCK);
    if (unsigned(block.slot) < unsigned(rules.lists.slots)) {
      const unsigned* const own = rules.lists.bits + size_t(block.slot) * WORDS_A_SLOT + word;
      words_[0] = own[upper_row % unsigned(MASK_SIDE) * WORDS_A_ROW],
      words_[1] = own[lower_row % unsigned(MASK_SIDE) * WORDS_A_ROW];
    }
    first_bit_ = SIZE == MASK_SIDE ? 0 : block.first_key % unsigned(MASK_SIDE) / WORDS_A_ROW;
    if (MAY_LACK_BITS && __any_sync(WHOLE_WARP, block.slot == BLOCK_WITHOUT_BITS)) {
      words_[0] = words_[1] = first_bit_ = 0;
#pragma unroll 1
      for (int bit = SIZE / WORDS_A_ROW - 2; bit >= 0; bit -= 2) {
        const int column = block.first_key + column_of_bit(word, 0) + bit * WORDS_A_ROW;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          words_[row] = 4 * words_[row] + 2 * shows(row, column + 1) + shows(row, column);
        }
      }
    }
  }

  // Also hides the columns outside each row's span.
  template <int SIZE>
  __forceinline__ void keep_within(KeyBlock<SIZE> block, const KeyRange& upper, const KeyRange& lower) {
    const KeyRange both{max(upper.begin, lower.begin), min(upper.end, lower.end)};
    if (!__any_sync(WHOLE_WARP, !block.is_full(both))) return;
    const int word = threadIdx.x % 4, first = block.first_key;
    words_[0] = words_[0] >> first_bit_ & bits_of_span(word, upper.begin - first, upper.end - first);
    words_[1] = words_[1] >> first_bit_ & bits_of_span(word, lower.begin - first, lower.end - first);
    first_bit_ = 0, hides_ = true;
  }

  __forceinline__ bool hides_any() const { return hides_; }
  __forceinline__ bool shows(int e) const { return words_[row_of(e)] >> first_bit_ & 1u << own_column_of(e); }

  template <int N> __forceinline__ void hide(float (&scores)[N]) const {
    if (!hides_) return;
#pragma unroll
    for (int e = 0; e < N; ++e) scores[e] = shows(e) ? scores[e] : minus_infinity();
  }

 private:
  unsigned words_[2] = {~0u, ~0u};
  int first_bit_ = 0;
  bool hides_ = false;
};

}  // namespace ok
