// Loading a block of paged keys or values into a swizzled tile, by one whole warp. The page table is read before the
// tile is free, which `wait_free` waits for. Keys past the sequence's end or in a bad page load as zeros, and so do
// pages behind a window, which may have been freed. Another warp reports the bad ones.
// Constants: Elem, BLOCK_KEYS, SLAB_BYTES, and BOX_KEYS, which divides both a block and, with BY_BOXES, a page.
#pragma once
#include <oprkit/divisor.cuh>
#include "../shared/sequence_map.cuh"
#include "../shared/sequences.cuh"

namespace ok {

// Pages that are no multiple of 8 keys would take TMA too many boxes, so they are copied by rows.
enum Paging { UNPAGED, BY_BOXES, BY_ROWS };

// Of one sequence and one KV head.
struct PagedBlock {
  const PageTable& table;
  int sequence;
  int head;
  int first_key;
  int first_seen;  // by the tile
  int keys;        // of the sequence

  // Of `run` rows from `row` on.
  __forceinline__ bool has(int row, int run = 1) const {
    return first_key + row < keys && first_key + row + run > first_seen;
  }

  __forceinline__ TokenPlace find(int row) const {
    return row < BLOCK_KEYS && has(row) ? find_paged_token(table, sequence, first_key + row, StreamState{})
                                        : TokenPlace{0, 0, false};
  }
};

// Without pages, a block is one box.
template <class Buffer, class WaitFree>
__forceinline__ void load_whole_block(Buffer& buffer, const SequenceMap& tensor, const BoxCorner& from, Barrier& landed,
                                      WaitFree wait_free) {
  wait_free();
  if (elect_one()) {
    landed.arrive_expecting(sizeof(buffer.slabs));
    buffer.template load<Elem>(tensor.map, from, landed);
  }
}

// The boxes of a tile's blocks, last to first. A lane looks up one, so a read of the table serves several blocks in
// turn, and the next read is in flight meanwhile: under load it takes as long as a block.
class PagedBoxes {
 public:
  __forceinline__ PagedBoxes(const Divisor& page_size) : page_size_(page_size) {}

  __forceinline__ void start(const PagedBlock& last) { turn_ = TURNS - 1, next_page_ = look_up(last, own_row()); }

  // Narrower elements fill the start of each row.
  template <class T, int SIZE, class Buffer, class WaitFree>
  __forceinline__ void load(Buffer& buffer, const SequenceMap& pool, const PagedBlock& block, Barrier& landed,
                            WaitFree wait_free, Use use = ONGOING) {
    constexpr int ROW_BYTES = round_up(SIZE * bytes_of<T>, SLAB_BYTES);
    if (++turn_ == TURNS) take_next_pages(block);
    const BoxCorner own = find_corner(pool, page_, block.head, 0, end_in_page_, row_in_page_);
    wait_free();
    if (elect_one()) landed.arrive_expecting(BLOCK_KEYS * ROW_BYTES);
    // One lane starts them all, several at once. Lanes that took turns would need a microsecond a block.
#pragma unroll
    for (int first = 0; first < BOXES; first += AT_ONCE) {
      BoxCorner corners[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        corners[i] = {of_box(own.at[0], first + i), of_box(own.at[1], first + i), own.at[2]};
      }
      const auto start_boxes = [&](Use known) {
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i < BOXES; ++i) {
          buffer.template load<T, ROW_BYTES>(pool.map, corners[i], landed, (first + i) * BOX_KEYS, known);
        }
      };
      if (elect_one()) use == FINAL ? start_boxes(FINAL) : start_boxes(ONGOING);
    }
  }

  // In the block that was loaded last, by a whole warp.
  __forceinline__ TokenPlace find(const PagedBlock& block, int row) const {
    const int box = row / BOX_KEYS, in_page = of_box(row_in_page_, box) + row % BOX_KEYS;
    return {of_box(page_, box), in_page, in_page < of_box(end_in_page_, box) && block.has(row)};
  }

 private:
  static constexpr int BOXES = BLOCK_KEYS / BOX_KEYS, TURNS = 32 / BOXES, AT_ONCE = 4;

  __forceinline__ int of_box(int value, int box) const { return __shfl_sync(WHOLE_WARP, value, turn_ * BOXES + box); }

  // From the first key of the first turn's block, so it is negative in later turns.
  static __forceinline__ int own_row() {
    return threadIdx.x % 32 % BOXES * BOX_KEYS - threadIdx.x % 32 / BOXES * BLOCK_KEYS;
  }

  __forceinline__ int look_up(const PagedBlock& block, int row) const {
    const int slot = divide(block.first_key + row, page_size_).whole;
    return block.has(row, BOX_KEYS) ? *element<int>(block.table.entries, block.sequence, slot) : -1;
  }

  __forceinline__ void take_next_pages(const PagedBlock& block) {
    const int key = block.first_key + own_row();
    const bool is_valid = unsigned(next_page_) < unsigned(block.table.pages);
    turn_ = 0, page_ = is_valid ? next_page_ : 0;
    next_page_ = look_up(block, own_row() - TURNS * BLOCK_KEYS);
    row_in_page_ = is_valid ? divide(key, page_size_).rest : 0;
    end_in_page_ = is_valid ? row_in_page_ + min(block.keys - key, BOX_KEYS) : 0;
  }

  const Divisor& page_size_;
  int turn_;
  int page_;
  int next_page_;
  int row_in_page_;
  int end_in_page_;
};

// A slab's worth of lanes copies each of up to 32 rows from `first_row` on, whose addresses the lanes have. Null gives
// zeros.
template <int ROW_BYTES, Use USE = ONGOING, int ROWS, int BUFFER_BYTES>
__forceinline__ void copy_rows(SwizzledTile<ROWS, BUFFER_BYTES, SLAB_BYTES>& buffer, int first_row,
                               const void* own_address) {
  constexpr int LANES_A_ROW = SLAB_BYTES / 16;
  const int lane = threadIdx.x % 32, own_byte = lane % LANES_A_ROW * 16;
#pragma unroll
  for (int first = 0; first < 32 && (ROWS % 32 == 0 || first_row + first < ROWS); first += 32 / LANES_A_ROW) {
    const int row = first + lane / LANES_A_ROW;
    const auto source =
        reinterpret_cast<const char*>(__shfl_sync(WHOLE_WARP, reinterpret_cast<unsigned long long>(own_address), row));
    // The swizzle repeats every 8 rows.
    char* const target = static_cast<char*>(buffer.at(row % 8, own_byte)) + (first_row + first / 8 * 8) * SLAB_BYTES;
#pragma unroll
    for (int slab = 0; slab < ROW_BYTES; slab += SLAB_BYTES) {
      const bool exists = source && slab + own_byte < ROW_BYTES;
      if constexpr (USE == FINAL) {
        // NVRTC before 13.4 miscompiles this copy if it can put a part of the target's address in a uniform register.
        unsigned odd = shared_address(target) + 1;
        asm volatile("" : "+r"(odd));
        stream_async<16>(__cvta_shared_to_generic((odd ^ 1) + slab * ROWS), source + slab + own_byte, exists);
      } else {
        copy_async(target + slab * ROWS, source + slab + own_byte, exists);
      }
    }
  }
}

// A lane finds one of each 32 keys. Every lane arrives at the barrier.
template <class T, int SIZE, class Buffer, class WaitFree>
__forceinline__ void load_by_rows(Buffer& buffer, const TensorRef& pool, const PagedBlock& block, Barrier& landed,
                                  WaitFree wait_free) {
  const T* found[ceil_div(BLOCK_KEYS, 32)];
#pragma unroll
  for (int i = 0; 32 * i < BLOCK_KEYS; ++i) {
    const TokenPlace place = block.find(32 * i + threadIdx.x % 32);
    found[i] = place.valid ? element<T>(pool, place.outer, place.row, block.head) : nullptr;
  }
  wait_free();
#pragma unroll
  for (int i = 0; 32 * i < BLOCK_KEYS; ++i) copy_rows<SIZE * bytes_of<T>>(buffer, 32 * i, found[i]);
  landed.arrive_after_copies();
}

}  // namespace ok
