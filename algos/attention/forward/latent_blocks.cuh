// A block of the latent kernels' keys in shared memory, and how it gets there from any page or slot. Values that are
// the keys' first channels are not loaded again. Keys that no row sees, or that have no place, load as zeros.
// Constants: KeyElem, ValueElem, VALUES_ARE_KEYS, HAS_KEY_SLOTS, PAGED, KEY_SCALES, VALUE_SCALES.
#pragma once
#include <oprkit/tma.cuh>
#include <oprkit/widen.cuh>
#include "../shared/cache_scales.cuh"
#include "latent_pieces.cuh"

namespace ok {

constexpr int SLAB_CHANNELS = 64, SLAB_BYTES = 128;
constexpr int KEY_SLABS = ceil_div(HEAD_SIZE, SLAB_CHANNELS);
constexpr int VALUE_SLABS = round_up(ceil_div(VALUE_SIZE, SLAB_CHANNELS), 2);  // so that warps can share them evenly
constexpr int FIRST_VALUE_SLAB = VALUES_ARE_KEYS ? 0 : KEY_SLABS;
constexpr bool WIDENS = bytes_of<KeyElem> == 1 || bytes_of<ValueElem> == 1;
constexpr bool HAS_KEY_FACTORS = HAS_KEY_SLOTS || KEY_SCALES != UNSCALED || VALUE_SCALES != UNSCALED;
static_assert(!VALUES_ARE_KEYS || VALUE_SLABS < KEY_SLABS);

constexpr int BLOCK_SLABS = VALUES_ARE_KEYS ? KEY_SLABS : KEY_SLABS + VALUE_SLABS;

// The slabs from FIRST to before END of some rows of keys and values, or of queries.
template <int ROWS, int FIRST, int END>
struct Slabs : SwizzledTile<ROWS, (END > FIRST ? END - FIRST : 1) * SLAB_BYTES, SLAB_BYTES> {
  // Calls visit(word, channel) for the thread's eight channels of each slab that it has of a head, whose first slab is
  // HEAD_SLAB. Eight lanes move a row.
  template <int HEAD_SLAB, int SIZE, class Visit> __forceinline__ void for_each_word(int row, Visit visit) {
    char* const first = static_cast<char*>(this->at(row, threadIdx.x % 8 * 16));
#pragma unroll
    for (int slab = FIRST > HEAD_SLAB ? FIRST : HEAD_SLAB; slab < END && (slab - HEAD_SLAB) * SLAB_CHANNELS < SIZE;
         ++slab) {
      visit(reinterpret_cast<uint4*>(first + (slab - FIRST) * ROWS * SLAB_BYTES), (slab - HEAD_SLAB) * SLAB_CHANNELS);
    }
  }

  // Bytes go to the start of the place of their widened values, so that no other thread needs them.
  template <int HEAD_SLAB, int SIZE, class Stored>
  __forceinline__ void copy_head(int row, const Stored* head, bool exists) {
    const int own = threadIdx.x % 8 * 8;
    for_each_word<HEAD_SLAB, SIZE>(row, [&](uint4* word, int channel) {
      const bool reads = exists && (channel + SLAB_CHANNELS <= SIZE || channel + own < SIZE);
      if constexpr (bytes_of<Stored> == 2) {
        copy_async(word, head + own + channel, reads);
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(word)),
                     "l"(head + own + channel), "r"(8 * reads)
                     : "memory");
      }
    });
  }

  // Once the thread's own copies have landed.
  template <int HEAD_SLAB, int SIZE, class Stored> __forceinline__ void widen_head(int row) {
    if constexpr (bytes_of<Stored> == 1) {
      for_each_word<HEAD_SLAB, SIZE>(row, [](uint4* word, int) {
        const uint2 bytes = *reinterpret_cast<const uint2*>(word);
        const uint2 low = widen_in_order<Elem>(bytes.x, Stored{}), high = widen_in_order<Elem>(bytes.y, Stored{});
        *word = {low.x, low.y, high.x, high.y};
      });
    }
  }
};

// Among the eight lanes that move a row.
template <class T> __forceinline__ const T* from_lane_of_row(const T* own, int lane) {
  return reinterpret_cast<const T*>(__shfl_sync(WHOLE_WARP, reinterpret_cast<size_t>(own), lane, 8));
}

struct KeyFactors {
  float of_scores[HAS_KEY_FACTORS ? BLOCK_KEYS : 1];  // negative for a key that is not there
  float of_weights[VALUE_SCALES != UNSCALED ? BLOCK_KEYS : 1];

  // True in some lane of a warp, if a key is not there.
  __forceinline__ bool marks_a_gap() const {
    const int own = threadIdx.x % ceil_div(BLOCK_KEYS, 2) * 2 * HAS_KEY_FACTORS;
    return of_scores[own] < 0.f | of_scores[own + HAS_KEY_FACTORS] < 0.f;
  }
};

struct KeySources {
  PageTable page_table;
  TensorRef key_slots;  // [batch, query, slot]
  Divisor page_size;
  int slot_count;
  CacheScales scales;
};

constexpr int NOWHERE = -1;

__forceinline__ const int* find_entry(const KeySources& sources, const Division& division, const Piece& piece,
                                      int key) {
  if (PAGED) return element<int>(sources.page_table.entries, piece.batch, divide(key, sources.page_size).whole);
  return element<int>(sources.key_slots, piece.batch,
                      piece.query_start + divide(piece.first_row, division.rows_a_query).whole, key);
}

// A key's page, or its slot. It is read apart from its use, so that several reads can be in flight.
__forceinline__ int look_up(const KeySources& sources, const Division& division, const Piece& piece, int key) {
  if (key < piece.seen.begin || key >= piece.seen.end) return NOWHERE;
  return HAS_KEY_SLOTS || PAGED ? *find_entry(sources, division, piece, key) : 0;
}

// From what `look_up` found. It reports a bad page or slot, and sets `spoils`.
__forceinline__ TokenPlace place_key(const KeySources& sources, const Piece& piece, int key, int found,
                                     const StreamState& state, int& spoils) {
  const bool is_seen = key >= piece.seen.begin && key < piece.seen.end;
  if (!HAS_KEY_SLOTS && !PAGED) return {piece.batch, piece.key_start + key, is_seen};
  const bool is_valid = unsigned(found) < unsigned(HAS_KEY_SLOTS ? sources.slot_count : sources.page_table.pages);
  if (!is_valid && (HAS_KEY_SLOTS ? found != NOWHERE : is_seen)) {
    report(state, BAD_PAGE_NUMBER, piece.batch);
    spoils = true;
  }
  const auto [page, row] = divide(HAS_KEY_SLOTS ? max(found, 0) : key, sources.page_size);
  return {HAS_KEY_SLOTS ? page : found, row, is_valid};
}

// For THREADS threads, from the block's first on. It may fill a block's slabs in several goes. Eight lanes copy a row
// in each turn. One of them finds that row, as finding costs more than copying.
template <int THREADS> class RowLoader {
 public:
  static __forceinline__ int look_up_own(const KeySources& sources, const Division& division, const Piece& piece,
                                         int first_key) {
    return has_row(own_turn()) ? look_up(sources, division, piece, first_key + row_of_turn(own_turn())) : NOWHERE;
  }

  // `found` is from `look_up_own`.
  template <class Params>
  __forceinline__ RowLoader(const Params& p, const Piece& piece, int first_key, int found, int& spoils) {
    if (has_row(own_turn())) {
      place_ = place_key(p.sources, piece, first_key + row_of_turn(own_turn()), found, p.state, spoils);
    }
    if (!place_.valid) return;
    key_ = element<KeyElem>(p.problem.k, place_.outer, place_.row, piece.kv_head);
    if (!VALUES_ARE_KEYS) value_ = element<ValueElem>(p.problem.v, place_.outer, place_.row, piece.kv_head);
  }

  template <class Rows> __forceinline__ void copy(Rows& rows) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (!has_row(turn)) continue;
      const KeyElem* const key = of_turn(key_, turn);
      rows.template copy_head<0, HEAD_SIZE>(row_of_turn(turn), key, key);
      if (!VALUES_ARE_KEYS) {
        rows.template copy_head<KEY_SLABS, VALUE_SIZE>(row_of_turn(turn), of_turn(value_, turn), key);
      }
    }
  }

  __forceinline__ void read_factors(KeyFactors& factors, const CacheScales& scales, const Piece& piece,
                                    const StreamState& state) const {
    if (!HAS_KEY_FACTORS || threadIdx.x % 8 >= TURNS || !has_row(own_turn())) return;
    const auto scale = [&](const TensorRef& own) {
      return read_scale(own, place_.outer, place_.row, piece.kv_head, piece.batch, state);
    };
    const int row = row_of_turn(own_turn());
    factors.of_scores[row] = !key_ ? -1.f : KEY_SCALES != UNSCALED ? scale(scales.k) : 1.f;
    if constexpr (VALUE_SCALES != UNSCALED) factors.of_weights[row] = key_ ? scale(scales.v) : 0.f;
  }

  template <class Rows> static __forceinline__ void widen(Rows& rows) {
#pragma unroll 1
    for (int turn = 0; WIDENS && turn < TURNS && has_row(turn); ++turn) {
      rows.template widen_head<0, HEAD_SIZE, KeyElem>(row_of_turn(turn));
      rows.template widen_head<KEY_SLABS, VALUE_SIZE, ValueElem>(row_of_turn(turn));
    }
  }

 private:
  static constexpr int ROWS_A_TURN = THREADS / 8, TURNS = ceil_div(BLOCK_KEYS, ROWS_A_TURN);
  static_assert(8 % TURNS == 0);

  static __forceinline__ int own_turn() { return threadIdx.x % TURNS; }
  static __forceinline__ int row_of_turn(int turn) { return threadIdx.x / 8 + turn * ROWS_A_TURN; }
  // The same for a whole warp.
  static __forceinline__ bool has_row(int turn) {
    return BLOCK_KEYS % ROWS_A_TURN == 0 || row_of_turn(turn) < BLOCK_KEYS;
  }

  template <class T> static __forceinline__ const T* of_turn(const T* own, int turn) {
    return TURNS == 1 ? own : from_lane_of_row(own, turn);
  }

  TokenPlace place_{};
  const KeyElem* key_ = nullptr;  // if the key is not there
  const ValueElem* value_ = nullptr;
};

}  // namespace ok
