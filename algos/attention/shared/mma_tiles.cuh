// Tiles of rows for blocks on mma.sync: loading them, their products, and storing the sums.
// A warp has WARP_STRIPS strips of 16 rows. With two, each matrix that it reads of the columns feeds twice the
// products. SLICES warps share those rows. Each takes a slice of the channels, and all of them hold all the scores.
// With two ROLES, a second set of warps does another job on the same rows. One set loads the tiles.
// Constants: BLOCK_ROWS, WARP_STRIPS, SLICES, ROLES.
#pragma once
#include <oprkit/mma.cuh>
#include <oprkit/mma_tf32.cuh>
#include "fragments.cuh"
#include "sequences.cuh"

namespace ok {

constexpr int WARP_ROWS = 16 * WARP_STRIPS, ROLE_THREADS = BLOCK_ROWS / WARP_ROWS * SLICES * 32,
              BLOCK_THREADS = ROLES * ROLE_THREADS;
static_assert(ROLES == 1 || SLICES == 1);
constexpr int FLOAT_RUN = 32;  // the terms that tensor cores sum of a float32 product

__forceinline__ unsigned thread_in_role() { return ROLES == 1 ? threadIdx.x : threadIdx.x % ROLE_THREADS; }
__forceinline__ int warp_first_row() { return thread_in_role() / (32 * SLICES) * WARP_ROWS; }
__forceinline__ int own_slice() { return threadIdx.x / 32 % SLICES; }
constexpr int slice_of(int width) { return SLICES == 1 ? round_up(width, 16) : ceil_div(width, 32 * SLICES) * 32; }

// A warp's accumulators over so many columns.
template <int COLUMNS> using Sums = float[WARP_STRIPS][COLUMNS / 2];

template <class Visit> __forceinline__ void for_each_strip(Visit visit) {
  visit(0);
  if constexpr (WARP_STRIPS == 2) visit(1);
}

// An object for each strip, from make(strip).
template <class T> struct ByStrip {
  T first, last;

  template <class Make>
  __forceinline__ explicit ByStrip(Make make) : first(make(0)), last(WARP_STRIPS == 1 ? first : make(1)) {}
  __forceinline__ T& operator[](int strip) { return strip ? last : first; }
};

// It is stored as slabs of ROWS x SLAB bytes. A row's words are swizzled, so that those of a matrix lie in different
// banks.
template <class T, int ROWS, int WIDTH> struct MmaTile {
  static constexpr int WORD = elements_a_word<T>, SLICE_BYTES = round_up(slice_of(WIDTH), 32) * bytes_of<T>;
  static constexpr int SLAB = SLICE_BYTES % 128 ? 64 : 128;
  alignas(128) char bytes[SLICES * SLICE_BYTES * ROWS];

  // A lane's place, from which others are one instruction away at most.
  struct Place {
    unsigned address;

    // `rows` is a multiple of 8, or 1 from an even row of floats. `channels` has no bit in common with the place's own.
    __forceinline__ T* moved(int rows, int channels) const {
      const int byte = channels * bytes_of<T>;
      return static_cast<T*>(
          __cvta_shared_to_generic((address ^ byte % SLAB ^ rows % 8 * 16) + (byte / SLAB * ROWS + rows) * SLAB));
    }
  };

  __forceinline__ Place at(unsigned row, unsigned channel) const {
    const unsigned byte = channel * sizeof(T), plain = row * SLAB + byte % SLAB;
    return {shared_address(bytes) + byte / SLAB * ROWS * SLAB + (plain ^ plain >> 3 & SLAB - 16)};
  }

  __forceinline__ Place in_own_slice(int row, int channel) const {
    return at(row, own_slice() * slice_of(WIDTH) + channel);
  }

  // Starts filling the tile. Where row_address(row) is null, and past WIDTH, it gets zeros. Quantised bytes are
  // multiplied by row_scale(row), if that is given.
  template <class Stored, class RowAddress, class... RowScale>
  __forceinline__ void load(RowAddress row_address, RowScale... row_scale) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const Stored* const source = row_address(own_row_of(turn));
      load_row(turn, source + own_channel(), source, (1.f * ... * row_scale(own_row_of(turn))));
    }
  }

  // A thread's share of one head's rows, of which those from `begin` to before `end` exist. It lasts over a main loop.
  class Source {
   public:
    __forceinline__ Source(const TensorRef& tensor, int batch, int head, int start, int begin, int end)
        : own_(element<T>(tensor, batch, start + own_row_of(0), head) + own_channel()),
          step_(tensor.stride[1]),
          past_begin_(own_row_of(0) - begin),
          count_(end - begin) {
      asm volatile("" : "+l"(own_));  // or each block would work it out again
    }

   private:
    friend MmaTile;
    const T* own_;
    const long long& step_;
    int past_begin_;
    unsigned count_;
  };

  __forceinline__ void load(const Source& source, unsigned first_row) {
    const T* own = source.own_ + first_row * source.step_;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn, own += ROWS / TURNS * source.step_) {
      load_row(turn, own, source.past_begin_ + first_row + turn * (ROWS / TURNS) < source.count_, 1.f);
    }
  }

  // From one head of a sequence, with zeros past its end.
  __forceinline__ void load(const TensorRef& tensor, int batch, int head, const Sequence& sequence, int first_row) {
    load(Source(tensor, batch, head, sequence.start, 0, sequence.length), first_row);
  }

  // By one warp, of a strip's rows, which are `step` apart. The first `count` exist.
  __forceinline__ void load_strip(int first_row, const T* first, long long step, int count) {
    const int row = threadIdx.x % 32 / 8, channel = threadIdx.x % 8 * WORD;
#pragma unroll
    for (int more = 0; more < 16; more += 4) {
      load_words<8>(at(first_row + row + more % 8, channel), more / 8 * 8, first + (row + more) * step + channel,
                    row + more < count, 1.f);
    }
  }

 private:
  static constexpr int LANES = ROLE_THREADS > 8 * ROWS ? ROLE_THREADS / ROWS : 8, TURNS = ROWS * LANES / ROLE_THREADS;
  static_assert(ROWS / TURNS % 8 == 0);

  static __forceinline__ int own_row_of(int turn) { return turn * (ROWS / TURNS) + thread_in_role() / LANES; }
  static __forceinline__ int own_channel() { return threadIdx.x % LANES * WORD; }

  template <class Stored> __forceinline__ void load_row(int turn, const Stored* source, bool exists, float scale) {
    load_words<LANES>(at(own_row_of(0), own_channel()), turn * (ROWS / TURNS), source, exists, scale);
  }

  // ABREAST lanes fill the row that is `rows` after their place.
  template <int ABREAST, class Stored>
  static __forceinline__ void load_words(const Place& own, int rows, const Stored* source, bool exists, float scale) {
    const auto is_below = [](int first, int end) {
      return first + ABREAST * WORD <= end || first + threadIdx.x % ABREAST * WORD < end;
    };
#pragma unroll
    for (int first = 0; first < SLICES * slice_of(WIDTH); first += ABREAST * WORD) {
      if (is_below(first, SLICES * slice_of(WIDTH))) {
        load_word(own.moved(rows, first), source + first, exists && is_below(first, WIDTH), scale);
      }
    }
  }

  static __forceinline__ void load_word(T* target, const T* source, bool read, float) {
    copy_async(target, source, read);
  }

  // int8 and e4m3 convert exactly under a scale of 1, so scales go to the scores and the output where they can.
  template <class Byte> static __forceinline__ void load_word(T* target, const Byte* source, bool read, float scale) {
    static_assert(bytes_of<Byte> == 1, "only quantised bytes are converted");
    struct alignas(WORD) Bytes {
      Byte at[WORD];
    };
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

struct Nothing {
  __forceinline__ void operator()() const {}
};

template <int N> struct Number {
  static constexpr int VALUE = N;
};

// sum[16 x 16] += a[16 x 16] * b[16 x 16]
template <class T> __forceinline__ void mma_two_tiles(float* sum, const unsigned* a, const unsigned (&b)[4]) {
  mma<T>(sum, a, b[0], b[1]), mma<T>(sum + 4, a, b[2], b[3]);
}

// The sums of one product as the left operand of the next: rounded to pairs, or in float32 as they are.
template <class T, int COLUMNS>
using LeftOperand = Choose<is_same<T, float>, Sums<COLUMNS>, unsigned[WARP_STRIPS][COLUMNS / 4]>;

// sum += the warp's rows of a * bᵀ, over its slice of their channels. It is TURNED if a has the keys.
// What is done `meanwhile` runs under its first instructions.
template <bool TURNED = false, class T, int N, int WIDTH, class Meanwhile = Nothing>
__forceinline__ void add_product_nt(Sums<N>& sum, const MmaTile<T, BLOCK_ROWS, WIDTH>& a, const MmaTile<T, N, WIDTH>& b,
                                    Meanwhile meanwhile = {}) {
  constexpr int DEPTH = slice_of(WIDTH), WORD = elements_a_word<T>;
  const unsigned lane = threadIdx.x % 32;
  const auto in_a = a.in_own_slice(warp_first_row() + lane % 16, lane / 16 * WORD);
  const auto in_b = b.in_own_slice(lane / 16 * 8 + lane % 8, lane / 8 % 2 * WORD);
  if constexpr (is_same<T, float>) {
    static_assert(WARP_STRIPS == 1 || sizeof(T) != sizeof(float));
    meanwhile();
    // A run is a slab.
    const auto add_run = [&](int run, auto length) {
      const auto read_a = [&](auto& fragment, int term) {
        load_matrices(fragment, in_a.moved(0, term) + run * BLOCK_ROWS * FLOAT_RUN);
      };
      const auto read_b = [&](auto& fragment, int term, int row) {
        load_matrices(fragment, in_b.moved(row, term) + run * N * FLOAT_RUN);
      };
      add_float_product<N, decltype(length)::VALUE, TURNED>(sum[0], read_a, read_b);
    };
#pragma unroll 4
    for (int run = 0; run < DEPTH / FLOAT_RUN; ++run) add_run(run, Number<FLOAT_RUN>{});
    if constexpr (DEPTH % FLOAT_RUN) add_run(DEPTH / FLOAT_RUN, Number<DEPTH % FLOAT_RUN>{});
  } else {
#pragma unroll
    for (int channel = 0; channel < DEPTH; channel += mma_depth<T>) {
      unsigned from_a[WARP_STRIPS][4], from_b[4];
      for_each_strip([&](int strip) { load_matrices(from_a[strip], in_a.moved(16 * strip, channel)); });
#pragma unroll
      for (int row = 0; row < N; row += 16) {
        load_matrices(from_b, in_b.moved(row, channel));
        for_each_strip([&](int strip) { mma_two_tiles<T>(sum[strip] + row / 2, from_a[strip], from_b); });
      }
      if (channel == 0) meanwhile();
    }
  }
}

// Shared memory in which the warps of the same rows add up their slices of such a product, all in the same order.
template <int COLUMNS> class SlicedProduct {
 public:
  // `sum` starts as zeros. The block must meet at a barrier between two calls.
  template <bool TURNED = false, class... Operands>
  __forceinline__ void find(Sums<COLUMNS>& sum, const Operands&... operands) {
    add_product_nt<TURNED>(sum, operands...);
    if constexpr (SLICES > 1) {
      const int first_warp = threadIdx.x / 32 - own_slice(), lane = threadIdx.x % 32;
      float* const own = sum[0];
#pragma unroll
      for (int e = 0; e < OWN; e += 4) {
        parts_[threadIdx.x / 32][e / 4][lane] = {own[e], own[e + 1], own[e + 2], own[e + 3]};
      }
      __syncthreads();
#pragma unroll
      for (int e = 0; e < OWN; e += 4) {
        float4 total = parts_[first_warp][e / 4][lane];
#pragma unroll
        for (int slice = 1; slice < SLICES; ++slice) {
          const float4 part = parts_[first_warp + slice][e / 4][lane];
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        own[e] = total.x, own[e + 1] = total.y, own[e + 2] = total.z, own[e + 3] = total.w;
      }
    }
  }

  // In place of `find`, by the warps whose rows skip these columns.
  __forceinline__ void sit_out() const {
    if constexpr (SLICES > 1) __syncthreads();
  }

 private:
  static constexpr int OWN = WARP_STRIPS * COLUMNS / 2;
  Choose<(SLICES > 1), float4[BLOCK_THREADS / 32][OWN / 4][32], char> parts_;
};

// sum += a * the warp's slice of b
template <class T, int N, int WIDTH>
__forceinline__ void add_product_nn(Sums<slice_of(WIDTH)>& sum, const unsigned (&a)[WARP_STRIPS][N / 4],
                                    const MmaTile<T, N, WIDTH>& b) {
  const auto in_b = b.in_own_slice(threadIdx.x % 16, threadIdx.x % 32 / 16 * elements_a_word<T>);
#pragma unroll
  for (int row = 0; row < N; row += mma_depth<T>) {
#pragma unroll
    for (int channel = 0; channel < slice_of(WIDTH); channel += 16) {
      unsigned from_b[4];
      load_matrices_transposed(from_b, in_b.moved(row, channel));
      for_each_strip([&](int strip) { mma_two_tiles<T>(sum[strip] + channel / 2, a[strip] + row / 4, from_b); });
    }
  }
}

template <class T, int N, int WIDTH>
__forceinline__ void add_product_nn(Sums<slice_of(WIDTH)>& sum, const Sums<N>& a, const MmaTile<T, N, WIDTH>& b) {
  if constexpr (is_same<T, float>) {
    static_assert(N <= FLOAT_RUN);
    // The instruction wants terms t and t + 4 from a thread that has 2t and 2t + 1. So b's rows are read in that order.
    const auto in_b = b.in_own_slice(own_first_column(), own_row(0));
    const auto read_a = [&](unsigned (&fragment)[4], int term) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = __float_as_uint(a[0][term / 2 + i % 2 * 2 + i / 2]);
    };
#pragma unroll
    for (int channel = 0; channel < slice_of(WIDTH); channel += 16) {
      add_float_product<16, N>(sum[0] + channel / 2, read_a, [&](unsigned (&fragment)[4], int term, int) {
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = __float_as_uint(*in_b.moved(term + i % 2, channel + i / 2 * 8));
      });
    }
  } else {
    unsigned pairs[WARP_STRIPS][N / 4];
    for_each_strip([&](int strip) { pack_fragment<T>(pairs[strip], a[strip]); });
    add_product_nn(sum, pairs, b);
  }
}

// Writes the warp's slice of one of the thread's two rows of a strip, if that `exists`. By a whole warp.
template <int WIDTH, class T, int N>
__forceinline__ void store_slice(T* head, const float (&sum)[N], int row, bool exists) {
  const int first = own_slice() * slice_of(WIDTH), room = exists ? WIDTH - first : 0;
  if constexpr (is_same<T, float>) {
#pragma unroll
    for (int e = 2 * row; e < N; e += 4) {
      if (const int column = own_first_column() + column_of(e); column < room) {
        store_pair(head + first + column, sum[e], sum[e + 1]);
      }
    }
  } else {
#pragma unroll
    for (int run = 0; run < N; run += 16) {
      unsigned words[4] = {};
#pragma unroll
      for (int e = 2 * row; e < 16 && run + e < N; e += 4) words[e / 4] = pack_pair<T>(sum[run + e], sum[run + e + 1]);
      trade_pairs(words);
      const int column = 2 * run + threadIdx.x % 4 * 8;
      if (column < room) *reinterpret_cast<uint4*>(head + first + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace ok
