// Finding a sequence in a dense, packed or paged tensor. Bad lengths and page numbers never lead out of bounds:
// they are reported, and the rows that depend on them are spoiled, which is to say filled with NaN.
#pragma once
#include <oprkit/numeric.cuh>
#include <oprkit/params.cuh>

namespace ok {

struct Sequences {
  const int* seqlens;     // or null
  const int* cu_seqlens;  // or null
  long long stride;       // of whichever is given
  int batch;
  int rows;   // along the token axis
  int bound;  // on a length
  bool packed;
  bool of_cache;     // the lengths are `cache_seqlens`
  bool allows_idle;  // a negative one is 0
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
    if (all.allows_idle && length < 0) length = 0;
  } else if (all.cu_seqlens) {
    const long long before = all.cu_seqlens[index * all.stride];
    length = all.cu_seqlens[(index + 1) * all.stride] - before;
    start = all.packed ? before : 0;
  }
  const bool valid = length >= 0 && length <= all.bound && start >= 0 && start + length <= all.rows;
  return valid ? Sequence{int(start), int(length), true} : Sequence{0, 0, false};
}

// The last sequence that starts at or before a packed row.
__forceinline__ int find_owner(const Sequences& all, int row) {
  int low = 0, high = all.batch;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (all.cu_seqlens[middle * all.stride] <= row ? low : high) = middle;
  }
  return low;
}

__forceinline__ bool has_lengths(const Sequences& all) { return all.seqlens || all.cu_seqlens; }

// Called by `threads` threads, numbered `thread`, of the whole launch.
__forceinline__ void report_bad_lengths(const Sequences& all, const StreamState& state, long long thread,
                                        long long threads) {
  if (!has_lengths(all)) return;
  for (long long index = thread; index < all.batch; index += threads) {
    if (!find_sequence(all, index).valid) report(state, all.of_cache ? BAD_CACHE_LENGTH : BAD_LENGTH, index);
  }
}

// The rows of an output that a sequence must write: its padding too, unless it is packed.
__forceinline__ int rows_to_write(const Sequences& all, int length) { return all.packed ? length : all.rows; }

// Among the first `count`. By a whole warp.
__forceinline__ bool has_bad_sequence(const Sequences& all, int count) {
#pragma unroll 1
  for (int first = 0; first < count; first += 32) {
    const int index = first + threadIdx.x % 32;
    if (__any_sync(WHOLE_WARP, index < count && !find_sequence(all, index).valid)) return true;
  }
  return false;
}

// If all sequences are good, shares out the packed rows before the first and after the last, as report_bad_lengths
// does sequences.
template <class Visit>
__forceinline__ void for_each_spare_row(const Sequences& all, long long thread, long long threads, Visit visit) {
  if (!all.packed) return;
  const int first = min(max(all.cu_seqlens[0], 0), all.rows);
  const int end = min(max(all.cu_seqlens[all.batch * all.stride], first), all.rows), count = all.rows - (end - first);
  if (thread / 32 * 32 >= count || has_bad_sequence(all, all.batch)) return;
  for (long long spare = thread; spare < count; spare += threads) visit(spare < first ? spare : spare + (end - first));
}

// If a sequence is bad, visits the packed rows that no good one has. The warp that finds the first bad one does it all.
// For a part of a batch, it spares the rows that seem to lie before or after that part.
template <bool IS_PART = false, class Visit>
__forceinline__ void for_each_lost_row(const Sequences& all, long long thread, long long threads, Visit visit) {
  if (!all.packed) return;
  int bad = thread / 32;
#pragma unroll 1
  while (bad < all.batch && find_sequence(all, bad).valid) bad += threads / 32;
  if (bad >= all.batch || has_bad_sequence(all, bad)) return;
  int reached = IS_PART ? min(max(all.cu_seqlens[0], 0), all.rows) : 0;
#pragma unroll 1
  for (int index = 0; index <= all.batch; ++index) {
    Sequence next{all.rows, 0, true};
    if (index < all.batch) {
      next = find_sequence(all, index);
    } else if (IS_PART && all.cu_seqlens[index * all.stride] >= reached) {
      next.start = min(all.cu_seqlens[index * all.stride], all.rows);
    }
    if (next.length == 0 && index < all.batch) continue;
#pragma unroll 1
    for (int row = reached + thread % 32; row < next.start; row += 32) visit(row);
    reached = max(reached, next.start + next.length);
  }
}

constexpr unsigned ZERO_BITS = 0, NAN_BITS = ~0u;  // in every float type

// Of one token. Heads are dense and aligned to 16 bytes.
template <class T, int WIDTH>
__forceinline__ void fill_heads(const TensorRef& tensor, int batch, int row, int first_head, int end_head,
                                unsigned bits) {
#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    uint4* const words = reinterpret_cast<uint4*>(element<T>(tensor, batch, row, head));
#pragma unroll 1
    for (int word = 0; word < WIDTH * sizeof(T) / 16; ++word) words[word] = uint4{bits, bits, bits, bits};
  }
}

// A tile of one head's rows. `batch` is negative if there is none.
struct TilePlace {
  int batch;
  int head;
  int first_row;
};

// The tile with this index. mma_tiles.py counts them; with packed sequences, some are past their ends.
template <int ROWS> __forceinline__ TilePlace find_tile(const Sequences& all, int heads, int index) {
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
  if (!valid) report(state, BAD_PAGE_NUMBER, sequence);
  return {page, token - slot * table.page_size, valid};
}

// Whether a token from `begin` to before `end` lies in a page that the pool does not have. By a whole warp.
__forceinline__ bool finds_bad_page(const PageTable& table, int sequence, int begin, int end,
                                    const StreamState& state) {
  const int end_slot = begin < end ? (end - 1) / table.page_size + 1 : 0;
  unsigned highest = 0;
#pragma unroll 4
  for (int slot = begin / table.page_size + threadIdx.x % 32; slot < end_slot; slot += 32) {
    highest = max(highest, *element<unsigned>(table.entries, sequence, slot));
  }
  const bool is_bad = __any_sync(WHOLE_WARP, end_slot > 0 && highest >= unsigned(table.pages));
  if (is_bad) report(state, BAD_PAGE_NUMBER, sequence);
  return is_bad;
}

}  // namespace ok
