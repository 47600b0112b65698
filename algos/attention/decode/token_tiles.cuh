// Tiles of 16 cached tokens in shared memory. A crew of BLOCK_HEADS warps copies a tile of as many adjacent heads, in
// whole rows, and then each warp reads one head of it.
// Constants: KeyElem, ValueElem, HEAD_SIZE, VALUE_SIZE, BLOCK_HEADS.
#pragma once
#include "../shared/cache_window.cuh"
#include <oprkit/mma.cuh>

namespace ok {

constexpr int TILE_TOKENS = 16;

// Their keys are numbered as in SeenTokens.
__forceinline__ KeyBlocks<TILE_TOKENS> tiles_of(const SeenTokens& seen) {
  return KeyBlocks<TILE_TOKENS>::covering({0, seen.count()});
}

// Which of the block's heads this warp computes.
__forceinline__ int place_in_crew() { return threadIdx.x / 32 % BLOCK_HEADS; }

// A barrier for each crew would do, but compute-sanitizer's racecheck then reports races across __syncthreads.
__forceinline__ void sync_crew() { BLOCK_HEADS == 1 ? __syncwarp() : __syncthreads(); }

template <class Element, int SIZE> class alignas(128) TokenTile {
 public:
  using Stored = Element;
  static constexpr int HEAD_BYTES = SIZE * sizeof(Stored);
  static constexpr int HEAD_COLUMNS = ceil_div(HEAD_BYTES, 16);

  // Within this warp's head.
  __forceinline__ void* at(int row, int byte) {
    const int head = 16 * HEAD_COLUMNS * place_in_crew();
    // The swizzle stays within 128 bytes, so whole multiples of that can be added after it.
    return HEAD_COLUMNS % 8 ? in_row(row, head + byte) : in_row(row, byte) + head;
  }

  // Row r comes from the address that lane `first_lane + r` holds. A null one gives zeros: the slot may hold NaN,
  // and 0 * NaN would reach the output.
  __forceinline__ void start_load(unsigned long long address, int first_lane) {
    constexpr int COPY = HEAD_BYTES % 16 ? 8 : 16, ROWS_A_WARP = TILE_TOKENS / BLOCK_HEADS;
    constexpr int ROWS_A_COPY = ROWS_A_WARP < 4 ? ROWS_A_WARP : ROWS_A_WARP < 8 || 16 * COLUMNS / COPY > 4 ? 4 : 8;
    constexpr int LANES_A_ROW = 32 / ROWS_A_COPY;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first_row = 0; first_row < ROWS_A_WARP; first_row += ROWS_A_COPY) {
      const int row = place_in_crew() * ROWS_A_WARP + first_row + lane / LANES_A_ROW;
      const char* const source = reinterpret_cast<const char*>(__shfl_sync(WHOLE_WARP, address, first_lane + row));
#pragma unroll
      for (int first = 0; first < 16 * COLUMNS; first += LANES_A_ROW * COPY) {
        const int byte = first + lane % LANES_A_ROW * COPY;
        if (byte >= 16 * COLUMNS) continue;
        stream_async<COPY>(in_row(row, byte), source + byte, source && byte < BLOCK_HEADS * HEAD_BYTES);
      }
    }
  }

 private:
  static_assert(BLOCK_HEADS == 1 || HEAD_BYTES % 16 == 0);
  static constexpr int COLUMNS = BLOCK_HEADS * HEAD_COLUMNS;
  // A swizzle, or else an odd pitch, puts the eight rows of a matrix load in different banks.
  static constexpr bool SWIZZLED = COLUMNS % 8 == 0;

  __forceinline__ char* in_row(int row, int byte) {
    const unsigned column = unsigned(byte) / 16;
    return reinterpret_cast<char*>(&cells_[row][SWIZZLED ? column ^ (row & 7) : column]) + (byte & 15);
  }

  uint4 cells_[TILE_TOKENS][SWIZZLED ? COLUMNS : COLUMNS | 1];
};

using KeyTile = TokenTile<KeyElem, HEAD_SIZE>;
using ValueTile = TokenTile<ValueElem, VALUE_SIZE>;

struct Stage {
  KeyTile k;
  ValueTile v;
};

// Lanes 0 to 15 find a tile's keys, and the others its values. Finding and loading are separate steps, so that the
// page table is read while earlier tiles are computed.
class TileLoader {
 public:
  struct Place {
    int outer;  // the sequence or the page, not checked yet
    int row;    // negative past the last token
  };

  __forceinline__ TileLoader(const CacheWindow& window, int first_kv_head) : window_(window) {
    const KVCache& cache = window.cache;
    const bool is_key = threadIdx.x % 32 < TILE_TOKENS;
    const auto bytes = [&](int axis) {
      return is_key ? cache.k.tokens.stride[axis] * sizeof(KeyElem) : cache.v.tokens.stride[axis] * sizeof(ValueElem);
    };
    base_ = reinterpret_cast<unsigned long long>(is_key ? cache.k.tokens.data : cache.v.tokens.data);
    base_ += first_kv_head * bytes(2);
    outer_bytes_ = bytes(0);
    row_bytes_ = bytes(1);
    table_ = &(is_key ? cache.k : cache.v).pages.entries;
  }

  __forceinline__ Place find(int sequence, const SeenTokens& seen, int tile, int end_tile) {
    const int index = tiles_of(seen)[tile].first_key + threadIdx.x % TILE_TOKENS;
    if (tile >= end_tile || index >= seen.count()) return {0, -1};
    const int position = seen.position(index), slot = slot_of(window_.cache, position);
    const int holder = find_holder(window_, sequence, seen.length, position, slot);
    if (holder < 0) return faults_ |= BAD_BEAM, Place{0, -1};
    const unsigned size = window_.cache.k.pages.page_size;
    if (size == 0) return {holder, slot};
    const int entry = size & (size - 1) ? slot / size : slot >> (31 - __clz(size));
    return {*element<int>(*table_, holder, entry), slot - entry * int(size)};
  }

  __forceinline__ void start_load(Stage& stage, const Place& place) {
    const unsigned long long address = address_of(place);
    stage.k.start_load(address, 0);
    stage.v.start_load(address, TILE_TOKENS);
  }

  // This warp's head, into L2. Two requests for each 128 bytes keep DRAM busier than one.
  __forceinline__ void prefetch(const Place& place) {
    const unsigned long long address = address_of(place);
    const int bytes = threadIdx.x % 32 < TILE_TOKENS ? KeyTile::HEAD_BYTES : ValueTile::HEAD_BYTES;
    for (int byte = 0; address && byte < bytes; byte += 64) prefetch_line(address + place_in_crew() * bytes + byte);
  }

  // Whether it has met a bad beam or page. By a whole warp.
  __forceinline__ bool reports_faults(int sequence, const StreamState& state) const {
    if (!__any_sync(WHOLE_WARP, faults_)) return false;
    if (faults_ & BAD_BEAM) report(state, BAD_BEAM, sequence);
    if (faults_ & BAD_PAGE_NUMBER) report(state, BAD_PAGE_NUMBER, sequence);
    return true;
  }

 private:
  // 0 for no token.
  __forceinline__ unsigned long long address_of(const Place& place) {
    const PageTable& pages = window_.cache.k.pages;
    const bool in_pool = !pages.page_size || unsigned(place.outer) < unsigned(pages.pages);
    if (place.row >= 0 && !in_pool) faults_ |= BAD_PAGE_NUMBER;
    return place.row >= 0 && in_pool ? base_ + unsigned(place.outer) * outer_bytes_ + unsigned(place.row) * row_bytes_ : 0;
  }

  const CacheWindow& window_;
  const TensorRef* table_;
  unsigned long long base_, outer_bytes_, row_bytes_;  // negative strides wrap
  unsigned faults_ = 0;
};

}  // namespace ok
