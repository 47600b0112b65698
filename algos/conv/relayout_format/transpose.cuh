// Between planar channels (NCHW) and interleaved ones (NCHW4, NHWC), a tile a block. transpose.py defines the terms.
//
// Shared memory holds the tile as the planar tensor does, a row a channel, and with every address the same modulo 16.
// So that side is a plain copy of aligned vectors, whatever the rows' length. The interleaved side moves in words of
// WIDTH elements, which are gathered from the rows or scattered to them.
#include <oprkit/mma.cuh>

using namespace ok;

using Elem = Unsigned<ELEMENT_BYTES>;
constexpr int VECTOR = 16 / ELEMENT_BYTES;
constexpr int WORDS_IN_FLIGHT = 4;
// Few lanes make the interleaved tile one dense range, in which a word may hold several pixels.
constexpr bool IS_NARROW = LANES <= 4;
static_assert(VECTOR % WIDTH == 0 && (IS_NARROW || LANES % WIDTH == 0));

struct Divisor {
  unsigned value;
  unsigned reciprocal;  // 2^31 / value, rounded up
};

// Exact while x * value <= 2^31.
__forceinline__ unsigned operator/(unsigned x, const Divisor& by) { return __umulhi(2 * x, by.reciprocal); }

struct Params {
  Elem* planar;
  Elem* interleaved;
  long long channels;
  long long padded_channels;
  long long pixels;
  long long image_stride;
  long long slab_stride;
  long long pixel_stride;
  unsigned channel_tiles;
  unsigned pixel_tiles;
  int tile_channels;
  Divisor tile_pixels;
  int pitch;            // between rows in shared memory
  int skew;             // added after every VECTOR rows, against bank conflicts
  int run_rows;         // a run is contiguous in both the planar tensor and shared memory
  Divisor run_vectors;  // the most that a run touches
  int padding;
};

// Small elements are packed into whole registers.
struct alignas(WIDTH* ELEMENT_BYTES) Word {
  static constexpr int PACKED = ceil_div(4, ELEMENT_BYTES) < WIDTH ? ceil_div(4, ELEMENT_BYTES) : WIDTH;
  using Part = Unsigned<PACKED * ELEMENT_BYTES>;
  Part parts[WIDTH / PACKED];

  __forceinline__ Elem get(int i) const { return parts[i / PACKED] >> i % PACKED * 8 * ELEMENT_BYTES; }
  __forceinline__ void add(int i, Elem x) { parts[i / PACKED] |= Part(x) << i % PACKED * 8 * ELEMENT_BYTES; }
};

// Where an element is in its tile, from its index in [slab, pixel, lane] order.
struct Place {
  unsigned slab, pixel, lane;

  __forceinline__ Place(const Params& p, unsigned index)
      : slab(index / LANES / p.tile_pixels), pixel(index / LANES - slab * p.tile_pixels.value), lane(index % LANES) {}
  __forceinline__ int row() const { return slab * LANES + lane; }
};

struct Tile {
  const Params& p;
  Elem* planar;
  Elem* interleaved;
  Elem* shared;
  int rows, padded_rows, pixels;
  unsigned indices;  // the end of [slab, pixel, lane] order

  __forceinline__ Tile(const Params& params, Elem* buffer) : p(params) {
    const unsigned column = blockIdx.x / p.channel_tiles;
    const long long image = column / p.pixel_tiles;
    const long long channel = 1LL * (blockIdx.x % p.channel_tiles) * p.tile_channels;
    const long long pixel = 1LL * (column % p.pixel_tiles) * p.tile_pixels.value;
    planar = p.planar + (image * p.channels + channel) * p.pixels + pixel;
    interleaved = p.interleaved + image * p.image_stride + channel / LANES * p.slab_stride + pixel * p.pixel_stride;
    shared = buffer + past_vector(planar);
    rows = min(p.channels - channel, 1LL * p.tile_channels);
    padded_rows = min(p.padded_channels - channel, 1LL * p.tile_channels);
    pixels = min(p.pixels - pixel, 1LL * p.tile_pixels.value);
    indices = round_up(rows, LANES) * pixels;
  }

  static __forceinline__ int past_vector(const Elem* at) {
    return reinterpret_cast<unsigned long long>(at) % 16 / ELEMENT_BYTES;
  }

  __forceinline__ Elem* shared_row(unsigned row) const {
    return shared + (row * p.pitch + (IS_NARROW ? 0 : row / VECTOR * p.skew));
  }

  __forceinline__ bool has_word(unsigned index) const {
    const bool has_row = IS_NARROW || Place(p, index).row() < rows;
    return (index < indices) & has_row;  // && would cost the compiler its common subexpressions
  }

  __forceinline__ Word& word(unsigned index) const {
    const Place at(p, index);
    const long long offset = IS_NARROW ? index : at.slab * p.slab_stride + at.pixel * p.pixel_stride + at.lane;
    return *reinterpret_cast<Word*>(interleaved + offset);
  }

  // Element `i` of the word at `index`. It is found from an earlier element, so that few are located from scratch.
  __forceinline__ Elem& staged(unsigned index, int i) const {
    const Place at(p, index + (LANES == 3 ? i % LANES : i - i % LANES));
    return (shared_row(at.row()) + at.pixel)[LANES == 3 ? i / LANES : i % LANES * p.pitch];
  }
};

// Between the planar tensor and shared memory. Only a run's ragged ends go an element at a time.
__forceinline__ void copy_planar(const Tile& tile) {
  const Params& p = tile.p;
  for (unsigned slot = threadIdx.x;; slot += THREADS) {
    const int run = slot / p.run_vectors, row = run * p.run_rows;
    if (row >= tile.rows) return;
    const int length = min(p.run_rows, tile.rows - row) * tile.pixels;
    Elem* const start = tile.planar + row * p.pixels;
    const int first = int(slot - run * p.run_vectors.value) * VECTOR - Tile::past_vector(start);
    Elem* const from = (TO_PLANAR ? tile.shared_row(row) : start) + first;
    Elem* const to = (TO_PLANAR ? start : tile.shared_row(row)) + first;
    if (first >= 0 && first + VECTOR <= length) {
      if constexpr (TO_PLANAR) {
        *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else {
        copy_async(to, from, true);
      }
    } else if (first < length) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        if (unsigned(first + i) < unsigned(length)) to[i] = from[i];
      }
    }
  }
}

__forceinline__ void clear_padding(const Tile& tile) {
  for (int row = tile.rows; row < tile.padded_rows; ++row) {
    for (int pixel = threadIdx.x; pixel < tile.pixels; pixel += THREADS) tile.shared_row(row)[pixel] = tile.p.padding;
  }
}

__forceinline__ void gather_words(const Tile& tile) {
  for (unsigned index = threadIdx.x * WIDTH; index < tile.indices; index += THREADS * WIDTH) {
    if (!tile.has_word(index)) continue;
    Word word = {};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) word.add(i, tile.staged(index, i));
    tile.word(index) = word;
  }
}

__forceinline__ void scatter_words(const Tile& tile) {
  constexpr unsigned STEP = THREADS * WIDTH;
  for (unsigned index = threadIdx.x * WIDTH; index < tile.indices; index += WORDS_IN_FLIGHT * STEP) {
    Word words[WORDS_IN_FLIGHT];
#pragma unroll
    for (int w = 0; w < WORDS_IN_FLIGHT; ++w) {
      if (tile.has_word(index + w * STEP)) words[w] = tile.word(index + w * STEP);
    }
#pragma unroll
    for (int w = 0; w < WORDS_IN_FLIGHT; ++w) {
      if (!tile.has_word(index + w * STEP)) continue;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) tile.staged(index + w * STEP, i) = words[w].get(i);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) relayout_format_transpose(const __grid_constant__ Params p) {
  extern __shared__ uint4 buffer[];
  const Tile tile(p, reinterpret_cast<Elem*>(buffer));
  if constexpr (TO_PLANAR) {
    scatter_words(tile);
    __syncthreads();
    copy_planar(tile);
  } else {
    copy_planar(tile);
    clear_padding(tile);
    wait_for_copies();
    __syncthreads();
    gather_words(tile);
  }
}
