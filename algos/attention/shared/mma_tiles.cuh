// Tiles of rows for blocks on mma.sync: loading them, their products, and storing the sums.
// A strip of 16 rows belongs to SLICES warps. Each takes a slice of the channels, and all of them hold all the scores.
// Constants: BLOCK_ROWS, SLICES.
#pragma once
#include <oprkit/mma.cuh>
#include <oprkit/mma_tf32.cuh>
#include "fragments.cuh"
#include "sequences.cuh"

namespace ok {

constexpr int BLOCK_THREADS = 2 * BLOCK_ROWS * SLICES;
constexpr int FLOAT_RUN = 32;  // the terms that tensor cores sum of a float32 product

__forceinline__ int warp_first_row() { return threadIdx.x / (32 * SLICES) * 16; }
__forceinline__ int own_slice() { return threadIdx.x / 32 % SLICES; }
constexpr int slice_of(int width) { return ceil_div(width, 16 * SLICES) * 16; }

template <class T, int ROWS, int WIDTH> struct PaddedTile {
  static constexpr int DEPTH = SLICES * slice_of(WIDTH), WORD = elements_a_word<T>;
  // The spare word puts the rows of each matrix load in different banks.
  alignas(16) T rows[ROWS][DEPTH + WORD];

  __forceinline__ const T* in_own_slice(int row, int channel) const { return &rows[row][own_slice() * slice_of(WIDTH) + channel]; }

  // Starts filling the tile. Where row_address(row) is null, and past WIDTH, it gets zeros. Quantised bytes are multiplied by
  // row_scale(row), if that is given.
  template <class Stored, class RowAddress, class... RowScale>
  __forceinline__ void load(RowAddress row_address, RowScale... row_scale) {
    constexpr int LANES = BLOCK_THREADS > 8 * ROWS ? BLOCK_THREADS / ROWS : 8;
#pragma unroll
    for (int turn = 0; turn < ROWS * LANES / BLOCK_THREADS; ++turn) {
      const int row = (turn * BLOCK_THREADS + threadIdx.x) / LANES;
      const Stored* const source = row_address(row);
      const float scale = (1.f * ... * row_scale(row));
#pragma unroll
      for (int first = 0; first < DEPTH; first += LANES * WORD) {
        const int column = first + threadIdx.x % LANES * WORD;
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
    static_assert(bytes_of<Byte> == 1, "only quantised bytes are converted");
    struct alignas(WORD) Bytes { Byte at[WORD]; };
    Bytes bytes = {};
    if (read) bytes = *reinterpret_cast<const Bytes*>(source);
    const auto real = [&](int i) { return to_float(bytes.at[i]) * scale; };
    const auto four_bytes = [&](int i) {
      if constexpr (is_same<T, float>) {
        return __float_as_uint(real(i));
      } else {
        return pack_pair<T>(real(2 * i), real(2 * i + 1));
      }
    };
    *reinterpret_cast<uint4*>(target) = uint4{four_bytes(0), four_bytes(1), four_bytes(2), four_bytes(3)};
  }
};

// The sums of one product as the left operand of the next: rounded to pairs, or in float32 as they are.
template <class T, int COLUMNS> using LeftOperand = Choose<is_same<T, float>, float[COLUMNS / 2], unsigned[COLUMNS / 4]>;

// sum[16 x N] += the warp's rows of a * bᵀ, over its slice of their channels. It is TURNED if a has the keys.
template <bool TURNED = false, class T, int N, int WIDTH>
__forceinline__ void add_product_nt(float (&sum)[N / 2], const PaddedTile<T, BLOCK_ROWS, WIDTH>& a,
                                    const PaddedTile<T, N, WIDTH>& b) {
  constexpr int DEPTH = slice_of(WIDTH), WORD = elements_a_word<T>;
  const int lane = threadIdx.x % 32;
  const auto read_a = [&](unsigned (&fragment)[4], int channel) {
    load_matrices(fragment, a.in_own_slice(warp_first_row() + lane % 16, channel + lane / 16 * WORD));
  };
  const auto read_b = [&](unsigned (&fragment)[4], int channel, int row) {
    load_matrices(fragment, b.in_own_slice(row + lane / 16 * 8 + lane % 8, channel + lane / 8 % 2 * WORD));
  };
  if constexpr (is_same<T, float>) {
    const auto from = [](int first, auto read) { return [=](auto& fragment, int term, auto... row) { read(fragment, first + term, row...); }; };
#pragma unroll 4
    for (int first = 0; first + FLOAT_RUN <= DEPTH; first += FLOAT_RUN) {
      add_float_product<N, FLOAT_RUN, TURNED>(sum, from(first, read_a), from(first, read_b));
    }
    if constexpr (DEPTH % FLOAT_RUN) add_float_product<N, 16, TURNED>(sum, from(DEPTH - 16, read_a), from(DEPTH - 16, read_b));
  } else {
#pragma unroll
    for (int channel = 0; channel < DEPTH; channel += mma_depth<T>) {
      unsigned from_a[4], from_b[4];
      read_a(from_a, channel);
#pragma unroll
      for (int row = 0; row < N; row += 16) {
        read_b(from_b, channel, row);
        mma<T>(sum + row / 2, from_a, from_b[0], from_b[1]);
        mma<T>(sum + row / 2 + 4, from_a, from_b[2], from_b[3]);
      }
    }
  }
}

// Shared memory in which a strip's warps add up their slices of such a product, all in the same order.
template <int COLUMNS> class SlicedProduct {
 public:
  // `sum` starts as zeros. The block must meet at a barrier between two calls.
  template <bool TURNED = false, class A, class B> __forceinline__ void find(float (&sum)[COLUMNS / 2], const A& a, const B& b) {
    add_product_nt<TURNED>(sum, a, b);
    if constexpr (SLICES > 1) {
      const int first_warp = threadIdx.x / 32 - own_slice(), lane = threadIdx.x % 32;
#pragma unroll
      for (int e = 0; e < COLUMNS / 2; e += 4) parts_[threadIdx.x / 32][e / 4][lane] = {sum[e], sum[e + 1], sum[e + 2], sum[e + 3]};
      asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_first_row() / 16), "n"(32 * SLICES) : "memory");
#pragma unroll
      for (int e = 0; e < COLUMNS / 2; e += 4) {
        float4 total = parts_[first_warp][e / 4][lane];
#pragma unroll
        for (int slice = 1; slice < SLICES; ++slice) {
          const float4 part = parts_[first_warp + slice][e / 4][lane];
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        sum[e] = total.x, sum[e + 1] = total.y, sum[e + 2] = total.z, sum[e + 3] = total.w;
      }
    }
  }

 private:
  Choose<(SLICES > 1), float4[BLOCK_THREADS / 32][COLUMNS / 8][32], char> parts_;
};

// sum[16 x the warp's slice] += a[16 x N] * b
template <class T, int N, int WIDTH>
__forceinline__ void add_product_nn(float (&sum)[slice_of(WIDTH) / 2], const unsigned (&a)[N / 4], const PaddedTile<T, N, WIDTH>& b) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < N; row += mma_depth<T>) {
#pragma unroll
    for (int channel = 0; channel < slice_of(WIDTH); channel += 16) {
      unsigned from_b[4];
      load_matrices_transposed(from_b, b.in_own_slice(row + lane % 16, channel + lane / 16 * elements_a_word<T>));
      mma<T>(sum + channel / 2, a + row / 4, from_b[0], from_b[1]);
      mma<T>(sum + channel / 2 + 4, a + row / 4, from_b[2], from_b[3]);
    }
  }
}

template <class T, int N, int WIDTH>
__forceinline__ void add_product_nn(float (&sum)[slice_of(WIDTH) / 2], const float (&a)[N / 2], const PaddedTile<T, N, WIDTH>& b) {
  if constexpr (is_same<T, float>) {
    static_assert(N <= FLOAT_RUN);
    // The instruction wants terms t and t + 4 from a thread that has 2t and 2t + 1. So b's rows are read in that order.
    const auto read_a = [&](unsigned (&fragment)[4], int term) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = __float_as_uint(a[term / 2 + i % 2 * 2 + i / 2]);
    };
#pragma unroll
    for (int channel = 0; channel < slice_of(WIDTH); channel += 16) {
      add_float_product<16, N>(sum + channel / 2, read_a, [&](unsigned (&fragment)[4], int term, int) {
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = __float_as_uint(*b.in_own_slice(term + own_first_column() + i % 2, channel + own_row(i / 2)));
      });
    }
  } else {
    unsigned pairs[N / 4];
    pack_fragment<T>(pairs, a);
    add_product_nn(sum, pairs, b);
  }
}

// Writes the warp's part of a tile, as far as its sequence is to write any.
template <class T, int WIDTH, int N>
__forceinline__ void store_rows(const TensorRef& tensor, const float (&sum)[N], const TilePlace& place,
                                const Sequences& all, const Sequence& sequence) {
  const int own_column = own_slice() * slice_of(WIDTH) + own_first_column();
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = place.first_row + warp_first_row() + own_row(row);
    if (token >= rows_to_write(all, sequence.length)) continue;
    T* const target = element<T>(tensor, place.batch, sequence.start + token, place.head) + own_column;
#pragma unroll
    for (int e = 2 * row; e < N; e += 4) {
      if (own_column + column_of(e) < WIDTH) store_pair(target + column_of(e), sum[e], sum[e + 1]);
    }
  }
}

}  // namespace ok
