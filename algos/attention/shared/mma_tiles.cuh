// Tiles of 16-bit rows for blocks of four warps on mma.sync: which one a block takes, loading, and products.
#pragma once
#include "fragments.cuh"
#include <oprkit/mma.cuh>
#include "sequences.cuh"

namespace ok {

constexpr int WARPS = 4;
constexpr int BLOCK_ROWS = 16 * WARPS;

// The tile with this index. mma_tiles.py counts them; with packed sequences, some are past their ends.
template <int ROWS = BLOCK_ROWS> __forceinline__ TilePlace find_tile(const Sequences& all, int heads, int index) {
  const int head = index % heads, slot = index / heads;
  if (!all.packed) {
    const int tiles = ceil_div(all.rows, ROWS);
    return {slot / tiles, head, slot % tiles * ROWS};
  }
  // Sequence b owns the slots from cu_seqlens[b] / ROWS + b on. That is enough for its tiles, and needs
  // neither a prefix sum nor the longest length.
  const auto first_slot = [&](int b) { return min(max(all.cu_seqlens[b * all.stride], 0), all.rows) / ROWS + b; };
  int low = 0, high = all.batch;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_slot(middle) <= slot ? low : high) = middle;
  }
  return {all.batch == 0 || slot < first_slot(low) ? -1 : low, head, (slot - first_slot(low)) * ROWS};
}

template <class T, int ROWS, int WIDTH> struct PaddedTile {
  static constexpr int DEPTH = round_up(WIDTH, mma_depth<T>), WORD = elements_a_word<T>;
  // The spare word puts the rows of each matrix load in different banks.
  alignas(16) T rows[ROWS][DEPTH + WORD];

  // Starts filling the tile. Where row_address(row) is null, and past WIDTH, it gets zeros. Quantised bytes are multiplied by
  // row_scale(row), if that is given.
  template <class Stored, class RowAddress, class... RowScale>
  __forceinline__ void load(RowAddress row_address, RowScale... row_scale) {
#pragma unroll
    for (int row = threadIdx.x / 8; row < ROWS; row += 4 * WARPS) {
      const Stored* const source = row_address(row);
      const float scale = (1.f * ... * row_scale(row));
#pragma unroll
      for (int first = 0; first < DEPTH; first += 8 * WORD) {
        const int column = first + threadIdx.x % 8 * WORD;
        if (column < DEPTH) load_word(&rows[row][column], source + column, source && column < WIDTH, scale);
      }
    }
  }

  // From one head of a sequence, with zeros past its end.
  __forceinline__ void load(const TensorRef& tensor, int batch, int head, const Sequence& sequence, int first_row) {
    const T* const first = element<T>(tensor, batch, sequence.start + first_row, head);
    load<T>([&](int row) { return first_row + row < sequence.length ? first + row * tensor.stride[1] : nullptr; });
  }

  static __forceinline__ void load_word(T* target, const T* source, bool read, float) { copy_async(target, source, read); }

  // int8 and e4m3 convert exactly under a scale of 1, so scales go to the scores and the output where they can.
  template <class Byte> static __forceinline__ void load_word(T* target, const Byte* source, bool read, float scale) {
    static_assert(bytes_of<Byte> == 1 && WORD == 8, "only quantised bytes are converted, and only to 16 bits");
    struct alignas(8) Eight { Byte at[8]; };
    Eight bytes = {};
    if (read) bytes = *reinterpret_cast<const Eight*>(source);
    const auto pair = [&](int i) { return pack_pair<T>(to_float(bytes.at[i]) * scale, to_float(bytes.at[i + 1]) * scale); };
    *reinterpret_cast<uint4*>(target) = uint4{pair(0), pair(2), pair(4), pair(6)};
  }
};

__forceinline__ int warp_first_row() { return threadIdx.x / 32 * 16; }

// sum[16 x N] += the warp's rows of a * bᵀ
template <class T, int N, int WIDTH>
__forceinline__ void add_product_nt(float (&sum)[N / 2], const PaddedTile<T, BLOCK_ROWS, WIDTH>& a,
                                    const PaddedTile<T, N, WIDTH>& b) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int channel = 0; channel < WIDTH; channel += mma_depth<T>) {
    unsigned from_a[4], from_b[4];
    load_matrices(from_a, &a.rows[warp_first_row() + lane % 16][channel + lane / 16 * elements_a_word<T>]);
#pragma unroll
    for (int row = 0; row < N; row += 16) {
      load_matrices(from_b, &b.rows[row + lane / 16 * 8 + lane % 8][channel + lane / 8 % 2 * elements_a_word<T>]);
      mma<T>(sum + row / 2, from_a, from_b[0], from_b[1]);
      mma<T>(sum + row / 2 + 4, from_a, from_b[2], from_b[3]);
    }
  }
}

// sum[16 x WIDTH] += a[16 x N] * b, where `a` is an earlier sum packed in pairs.
template <class T, int N, int WIDTH>
__forceinline__ void add_product_nn(float (&sum)[round_up(WIDTH, 16) / 2], const unsigned (&a)[N / 4],
                                    const PaddedTile<T, N, WIDTH>& b) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < N; row += mma_depth<T>) {
#pragma unroll
    for (int channel = 0; channel < WIDTH; channel += 16) {
      unsigned from_b[4];
      load_matrices_transposed(from_b, &b.rows[row + lane % 16][channel + lane / 16 * elements_a_word<T>]);
      mma<T>(sum + channel / 2, a + row / 4, from_b[0], from_b[1]);
      mma<T>(sum + channel / 2 + 4, a + row / 4, from_b[2], from_b[3]);
    }
  }
}

// Writes the warp's rows of a tile, as far as its sequence is to write any.
template <class T, int WIDTH, int N>
__forceinline__ void store_rows(const TensorRef& tensor, const float (&sum)[N], const TilePlace& place,
                                const Sequences& all, const Sequence& sequence) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = place.first_row + warp_first_row() + own_row(row);
    if (token >= rows_to_write(all, sequence.length)) continue;
    T* const target = element<T>(tensor, place.batch, sequence.start + token, place.head) + own_first_column();
#pragma unroll
    for (int e = 2 * row; e < WIDTH / 2; e += 4) {
      *reinterpret_cast<unsigned*>(target + column_of(e)) = pack_pair<T>(sum[e], sum[e + 1]);
    }
  }
}

}  // namespace ok
