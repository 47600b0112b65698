// Tiles of 16 cached tokens in shared memory. A crew of BLOCK_HEADS warps copies a tile of as many adjacent heads, in
// whole rows, and then each warp reads one head of it.
// Constants: KeyElem, ValueElem, HEAD_SIZE, VALUE_SIZE, WARPS, BLOCK_HEADS.
#pragma once
#include "../shared/cache_window.cuh"
#include <oprkit/divisor.cuh>
#include <oprkit/mma.cuh>
#include "tile_scales.cuh"

namespace ok {

constexpr int TILE_TOKENS = 16;
constexpr int CREWS = WARPS / BLOCK_HEADS;

// Their keys are numbered as in SeenTokens.
__forceinline__ KeyBlocks<TILE_TOKENS> tiles_of(const SeenTokens& seen) {
  return KeyBlocks<TILE_TOKENS>::covering({0, seen.count()});
}

// Which of the block's heads this warp computes.
__forceinline__ int place_in_crew() { return threadIdx.x / 32 % BLOCK_HEADS; }

// A barrier for each crew would do, but compute-sanitizer's racecheck then reports races across __syncthreads.
__forceinline__ void sync_crew() { BLOCK_HEADS == 1 ? __syncwarp() : __syncthreads(); }

// These keep the compiler from taking a value apart, to work it out again in each of its users.
__forceinline__ int kept(int value) {
  asm("" : "+r"(value));
  return value;
}

__forceinline__ unsigned long long kept(unsigned long long value) {
  asm volatile("" : "+l"(value));
  return value;
}

template <class Element, int SIZE> class alignas(128) TokenTile {
 public:
  using Stored = Element;
  static constexpr int HEAD_BYTES = SIZE * sizeof(Stored);
  static constexpr int HEAD_COLUMNS = ceil_div(HEAD_BYTES, 16);

  // Within this warp's head. `more` is a constant that has no bit in common with `byte`.
  __forceinline__ void* at(int row, int byte, int more = 0) {
    constexpr bool HEADS_ARE_ALIGNED = HEAD_COLUMNS % 8 == 0 || (HEAD_COLUMNS & HEAD_COLUMNS - 1) == 0;
    const int own = 16 * HEAD_COLUMNS * place_in_crew() + byte;
    if (!HEADS_ARE_ALIGNED) return bytes_ + offset(row, own + more);
    return bytes_ + (kept(offset(row, own)) ^ swizzled(0, more)) + unswizzled(0, more);
  }

  // Row r comes from the address that lane `first_lane + r` holds. A null one gives zeros: the slot may hold NaN,
  // and 0 * NaN would reach the output.
  __forceinline__ void start_load(unsigned long long address, int first_lane) {
    constexpr int COPY = HEAD_BYTES % 16 ? 8 : 16, ROWS_A_WARP = TILE_TOKENS / BLOCK_HEADS;
    constexpr int ROWS_A_COPY = ROWS_A_WARP < 4 ? ROWS_A_WARP : ROWS_A_WARP < 8 || 16 * COLUMNS / COPY > 4 ? 4 : 8;
    constexpr int LANES_A_ROW = 32 / ROWS_A_COPY;
    const int lane = threadIdx.x % 32, row = place_in_crew() * ROWS_A_WARP + lane / LANES_A_ROW;
    const int own_byte = lane % LANES_A_ROW * COPY;
    // The odd bit makes every target the result of an XOR. If one is a sum with a uniform register, NVRTC before 13.4
    // turns its copy into an illegal instruction.
    const int own = kept(int(shared_address(bytes_)) + offset(row, own_byte) + 1);
#pragma unroll
    for (int first_row = 0; first_row < ROWS_A_WARP; first_row += ROWS_A_COPY) {
      const auto source = reinterpret_cast<const char*>(__shfl_sync(WHOLE_WARP, address, first_lane + first_row + row));
#pragma unroll
      for (int first = 0; first < 16 * COLUMNS; first += LANES_A_ROW * COPY) {
        const int byte = first + own_byte;
        if (byte >= 16 * COLUMNS) continue;
        const int target = (own ^ (swizzled(first_row, first) | 1)) + unswizzled(first_row, first);
        stream_async<COPY>(__cvta_shared_to_generic(target), source + byte, source && byte < BLOCK_HEADS * HEAD_BYTES);
      }
    }
  }

 private:
  static_assert(BLOCK_HEADS == 1 || HEAD_BYTES % 16 == 0);
  static constexpr int COLUMNS = BLOCK_HEADS * HEAD_COLUMNS;
  // A swizzle, or else an odd pitch, puts the eight rows of a matrix load in different banks.
  static constexpr bool SWIZZLED = COLUMNS % 8 == 0;
  static constexpr int PITCH = 16 * (SWIZZLED ? COLUMNS : COLUMNS | 1);

  // A byte's offset has two terms. For places with no bit in common the first add up, and the second combine by XOR. So
  // a lane swizzles its own place once, and reaches each of the others with one instruction.
  static __forceinline__ int unswizzled(int row, int byte) { return row * PITCH + (SWIZZLED ? byte & ~0x70 : byte); }
  static __forceinline__ int swizzled(int row, int byte) { return SWIZZLED ? (byte ^ row << 4) & 0x70 : 0; }
  static __forceinline__ int offset(int row, int byte) { return unswizzled(row, byte) + swizzled(row, byte); }

  char bytes_[TILE_TOKENS * PITCH];
};

using KeyTile = TokenTile<KeyElem, HEAD_SIZE>;
using ValueTile = TokenTile<ValueElem, VALUE_SIZE>;

struct Stage : TileScales<HAS_TOKEN_SCALES> {
  KeyTile k;
  ValueTile v;
};

// Of a tile. Lanes 0 to 15 have its keys, and the others its values.
struct TokenPlaces {
  int outer;  // the sequence or the page, not checked yet
  int row;    // or one of these two:
  static constexpr int NO_TOKEN = -1, NO_BEAM = -2;
};

// Finding and loading are separate steps, so that the page table is read while earlier tiles are computed.
class TileLoader {
 public:
  __forceinline__ TileLoader(const CacheWindow& window, const Divisor& page_size, int first_kv_head)
      : window_(window), page_size_(page_size) {
    const auto &k = window.cache.k, &v = window.cache.v;
    const auto bytes = [&](int axis) {
      return is_key() ? k.tokens.stride[axis] * sizeof(KeyElem) : v.tokens.stride[axis] * sizeof(ValueElem);
    };
    base_ = reinterpret_cast<unsigned long long>(is_key() ? k.tokens.data : v.tokens.data) + first_kv_head * bytes(2);
    outer_bytes_ = bytes(0), row_bytes_ = bytes(1);
    const TensorRef &of_k = k.pages.entries, &of_v = v.pages.entries;
    table_ = static_cast<const int*>(is_key() ? of_k.data : of_v.data);
    holder_step_ = is_key() ? of_k.stride[0] : of_v.stride[0], entry_step_ = is_key() ? of_k.stride[1] : of_v.stride[1];
  }

  __forceinline__ TokenPlaces find(int sequence, const SeenTokens& seen, int tile, int end_tile) const {
    const int index = tiles_of(seen)[tile].first_key + threadIdx.x % TILE_TOKENS;
    if (index >= min(end_tile * TILE_TOKENS, seen.count())) return {0, TokenPlaces::NO_TOKEN};
    const int position = seen.position(index), slot = slot_of(window_.cache, position);
    const int holder = find_holder(window_, sequence, seen.length, position, slot);
    if (HAS_BEAMS && holder < 0) return {0, TokenPlaces::NO_BEAM};
    const auto [entry, row] = divide(slot, page_size_);
    return {is_paged() ? (table_ + holder * holder_step_)[entry * entry_step_] : holder, row};
  }

  // Returns the lane's Fault, or 0.
  __forceinline__ int start_load(Stage& stage, const TokenPlaces& places, const CacheScales& scales,
                                 int kv_head) const {
    const unsigned long long address = address_of(places);
    stage.k.start_load(address, 0);
    stage.v.start_load(address, TILE_TOKENS);
    stage.start_load(scales, places.outer, places.row, kv_head, address);
    if (HAS_BEAMS && places.row == TokenPlaces::NO_BEAM) return BAD_BEAM;
    return (places.row >= 0) & !is_in_pool(places) ? BAD_PAGE_NUMBER : 0;
  }

  // This warp's head, into L2. Two requests for each 128 bytes keep DRAM busier than one.
  __forceinline__ void prefetch(const TokenPlaces& places) const {
    const unsigned long long address = address_of(places);
    const int bytes = is_key() ? KeyTile::HEAD_BYTES : ValueTile::HEAD_BYTES;
#pragma unroll
    for (int byte = 0; byte < KeyTile::HEAD_BYTES || byte < ValueTile::HEAD_BYTES; byte += 64) {
      if (address && byte < bytes) prefetch_line(address + place_in_crew() * bytes + byte);
    }
  }

 private:
  static __forceinline__ bool is_key() { return threadIdx.x % 32 < TILE_TOKENS; }
  __forceinline__ bool is_paged() const { return window_.cache.k.pages.page_size; }

  __forceinline__ bool is_in_pool(const TokenPlaces& places) const {
    return !is_paged() | (unsigned(places.outer) < unsigned(window_.cache.k.pages.pages));
  }

  // 0 for no token.
  __forceinline__ unsigned long long address_of(const TokenPlaces& places) const {
    const auto address = kept(base_ + unsigned(places.outer) * outer_bytes_ + unsigned(places.row) * row_bytes_);
    return (places.row >= 0) & is_in_pool(places) ? address : 0;
  }

  const CacheWindow& window_;
  const Divisor& page_size_;
  const int* table_;
  long long holder_step_, entry_step_;
  unsigned long long base_, outer_bytes_, row_bytes_;  // negative strides wrap
};

}  // namespace ok
