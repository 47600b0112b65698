// Finding a sequence in a dense, packed or paged tensor. Bad lengths and page numbers never lead out of bounds.
#pragma once
#include "params.cuh"

namespace ok {

struct Sequences {
  const int* seqlens;     // or null
  const int* cu_seqlens;  // or null
  long long stride;       // of whichever is given
  int batch;
  int rows;   // along the token axis
  int bound;  // on a length
  bool packed;
};

struct Sequence {
  int start;  // its first row along the token axis
  int length;
  bool valid;  // if not, it is taken as empty
};

__forceinline__ Sequence find_sequence(const Sequences& all, int index) {
  long long start = 0, length = all.rows;
  if (all.seqlens) {
    length = all.seqlens[index * all.stride];
  } else if (all.cu_seqlens) {
    const long long before = all.cu_seqlens[index * all.stride];
    length = all.cu_seqlens[(index + 1) * all.stride] - before;
    start = all.packed ? before : 0;
  }
  const bool valid = length >= 0 && length <= all.bound && start >= 0 && start + length <= all.rows;
  return valid ? Sequence{int(start), int(length), true} : Sequence{0, 0, false};
}

// Called by `threads` threads, numbered `thread`, of the whole launch.
__forceinline__ void report_bad_lengths(const Sequences& all, const StreamState& state, long long thread,
                                        long long threads) {
  if (!all.seqlens && !all.cu_seqlens) return;
  for (long long index = thread; index < all.batch; index += threads) {
    if (!find_sequence(all, index).valid) report(state, BAD_LENGTH);
  }
}

// The rows of an output that a sequence must write: its padding too, unless it is packed.
__forceinline__ int rows_to_write(const Sequences& all, int length) { return all.packed ? length : all.rows; }

// Shares out the packed rows before the first sequence and after the last, as report_bad_lengths does sequences.
template <class Visit>
__forceinline__ void for_each_spare_row(const Sequences& all, long long thread, long long threads, Visit visit) {
  if (!all.packed) return;
  const int first = min(max(all.cu_seqlens[0], 0), all.rows);
  const int end = min(max(all.cu_seqlens[all.batch * all.stride], first), all.rows);
  for (long long spare = thread; spare < all.rows - (end - first); spare += threads) {
    visit(spare < first ? spare : spare + (end - first));
  }
}

// Zeroes every head of one token. Heads are dense and aligned to 16 bytes.
template <class T, int WIDTH> __forceinline__ void clear_token(const TensorRef& tensor, int batch, int row, int heads) {
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    uint4* const words = reinterpret_cast<uint4*>(element<T>(tensor, batch, row, head));
#pragma unroll 1
    for (int word = 0; word < WIDTH * sizeof(T) / 16; ++word) words[word] = uint4{};
  }
}

// A tile of one head's rows. `batch` is negative if there is none.
struct TilePlace {
  int batch;
  int head;
  int first_row;
};

struct PageTable {
  TensorRef entries;  // null unless paged
  int page_size;
  int pages;
};

// A token's place along a tensor's first two axes. Packed tensors have a leading axis of length 1.
struct TokenPlace {
  int outer;
  int row;
  bool valid;
};

__forceinline__ TokenPlace find_paged_token(const PageTable& table, int sequence, int token, const StreamState& state) {
  const int slot = token / table.page_size;
  const int page = *element<int>(table.entries, sequence, slot);
  const bool valid = page >= 0 && page < table.pages;
  if (!valid) report(state, BAD_PAGE_NUMBER);
  return {page, token - slot * table.page_size, valid};
}

}  // namespace ok
