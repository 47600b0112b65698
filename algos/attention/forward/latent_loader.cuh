// The first warpgroup of latent.cuh. Two PARTNERS, a cluster, each load half of every block for both.
// That gains about 4% with 128 heads, where the GPU is at its power limit. Fetching queries or keys into L2 ahead of
// time gains nothing, and with few heads it loses.
#pragma once
#include "latent_shared.cuh"

namespace ok {

__forceinline__ void load_box_for_partners(void* target, const TensorMap& map, int channel, const BoxCorner& c,
                                           Barrier& done, Use use) {
  if constexpr (PARTNERS == 1) return load_box(target, map, channel, c, done, use);
  unsigned long long usual;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], "
      "[%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(shared_address(target)),
      "l"(&map), "r"(channel), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(shared_address(&done)),
      "h"((unsigned short)3), "l"(use == FINAL ? evict_first() : usual)
      : "memory");
}

// Each of its threads arrives once at each of a block's barriers.
class Loader {
 public:
  __forceinline__ Loader(Shared& shared, const Params& p) : shared_(shared), p_(p) {}

  __forceinline__ void load(const Piece& piece) {
    if (piece.first_key >= piece.end_key) return;
    int found = look_ahead(piece, piece.first_key);
    load_queries(piece);
#pragma unroll 1
    for (int key = piece.first_key; key < piece.end_key; key += BLOCK_KEYS, at_.advance()) {
      if constexpr (BOX_KEYS > 0) {
        load_boxes(piece, key, found);
      } else {
        load_rows(piece, key, found);
      }
    }
    if (WIDENS) widen_previous<0>();
  }

 private:
  static constexpr int BOXES_A_SLAB = BLOCK_KEYS / (BOX_KEYS ? BOX_KEYS : BLOCK_KEYS);

  static __forceinline__ int& spoils(const Piece& queued) { return const_cast<int&>(queued.is_spoiled); }

  // The copies hold the phase open, and the arrival publishes the thread's ordinary writes.
  static __forceinline__ void arrive_with_copies(Barrier& landed) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
    landed.arrive();
  }

  __forceinline__ void load_queries(const Piece& piece) {
    const auto [head, query] =
        find_row(p_.problem, p_.division, piece.kv_head, piece.first_row + threadIdx.x / 8 + threadIdx.x % 4 * 16);
    const Elem* const own =
        query < piece.queries ? element<Elem>(p_.problem.q, piece.batch, piece.query_start + query, head) : nullptr;
    shared_.ring.wait_empty(at_.main);
    if (HAS_SCARCE) shared_.scarce_ring.wait_empty(at_.scarce);
#pragma unroll 1
    for (int turn = 0; turn < TILE_ROWS / 16; ++turn) {
      const Elem* const source = from_lane_of_row(own, turn);
      shared_.queries(at_).copy_head<0, HEAD_SIZE>(threadIdx.x / 8 + turn * 16, source, source);
      if (HAS_SCARCE) shared_.scarce(at_).copy_head<0, HEAD_SIZE>(threadIdx.x / 8 + turn * 16, source, source);
    }
    arrive_with_copies(shared_.ring.full[at_.main.stage]);
    if (HAS_SCARCE) arrive_with_copies(shared_.scarce_ring.full[at_.scarce.stage]);
    at_.advance();
  }

  // The thread's entry of the table or of the slots, which is read a block before its use.
  __forceinline__ int look_ahead(const Piece& piece, int first_key) const {
    if constexpr (BOX_KEYS > 0) {
      return look_up(p_.sources, p_.division, piece, first_key + own_box() % BOXES_A_SLAB * BOX_KEYS);
    }
    return RowLoader<128>::look_up_own(p_.sources, p_.division, piece, first_key);
  }

  // A thread has one box of one slab. A warp issues its boxes one by one, so they are dealt round the warps.
  static __forceinline__ int own_box() { return threadIdx.x % 32 * 4 + threadIdx.x / 32; }

  __forceinline__ void load_boxes(const Piece& piece, int first_key, int& found) {
    constexpr int SLABS = KEY_SLABS + (VALUES_ARE_KEYS ? 0 : ceil_div(VALUE_SIZE, SLAB_CHANNELS));
    const int box = own_box(), slab = box / BOXES_A_SLAB, row = box % BOXES_A_SLAB * BOX_KEYS, key = first_key + row;
    const TokenPlace place = place_key(p_.sources, piece, key, found, p_.state, spoils(piece));
    found = look_ahead(piece, first_key + BLOCK_KEYS);
    const SequenceMap& tensor = VALUES_ARE_KEYS || slab < KEY_SLABS ? p_.k : p_.v;
    const int length = place.valid ? min(piece.seen.end - key, BOX_KEYS) : 0,
              channel = (slab < KEY_SLABS ? slab : slab - KEY_SLABS) * SLAB_CHANNELS;
    const BoxCorner from =
        find_corner(tensor, place.valid * place.outer, piece.kv_head, place.valid * place.row, length, 0);
    const bool is_own = box % PARTNERS == blockIdx.x % PARTNERS;
    const auto load = [&](Barrier& landed, bool has_box) {
      landed.arrive_expecting(has_box * BOX_KEYS * SLAB_BYTES);
      void* const target = static_cast<char*>(shared_.slab(at_, slab)) + row * SLAB_BYTES;
      if (has_box && is_own) {
        load_box_for_partners(target, tensor.map, channel, from, landed, p_.reads_once ? FINAL : ONGOING);
      }
      __syncwarp();
    };
    shared_.ring.wait_empty(at_.main);
    load(shared_.ring.full[at_.main.stage], slab >= SCARCE_SLABS && slab < SLABS);
    if constexpr (HAS_SCARCE) {
      shared_.scarce_ring.wait_empty(at_.scarce);
      load(shared_.scarce_ring.full[at_.scarce.stage], slab < SCARCE_SLABS);
    }
  }

  // Bytes are widened a block late, under the next block's copies.
  __forceinline__ void load_rows(const Piece& piece, int first_key, int& found) {
    const RowLoader<128> rows(p_, piece, first_key, found, spoils(piece));
    found = look_ahead(piece, first_key + BLOCK_KEYS);
    shared_.ring.wait_empty(at_.main);
    rows.copy(shared_.keys(at_));
    rows.read_factors(shared_.factors[at_.main.stage], p_.sources.scales, piece, p_.state);
    WIDENS ? end_copy_group() : arrive_with_copies(shared_.ring.full[at_.main.stage]);
    if (WIDENS && first_key != piece.first_key) widen_previous<1>();
    if constexpr (HAS_SCARCE) {
      shared_.scarce_ring.wait_empty(at_.scarce);
      rows.copy(shared_.scarce(at_));
      WIDENS ? end_copy_group() : arrive_with_copies(shared_.scarce_ring.full[at_.scarce.stage]);
    }
  }

  template <int LATER_GROUPS> __forceinline__ void widen_previous() {
    const Place previous{at_.main.previous(), at_.scarce.previous()};
    wait_for_copy_groups<LATER_GROUPS + HAS_SCARCE>();
    RowLoader<128>::widen(shared_.keys(previous));
    wait_for_copy_groups<LATER_GROUPS>();
    if (HAS_SCARCE) RowLoader<128>::widen(shared_.scarce(previous));
    fence_async_proxy();
    shared_.ring.full[previous.main.stage].arrive();
    if (HAS_SCARCE) shared_.scarce_ring.full[previous.scarce.stage].arrive();
  }

  Shared& shared_;
  const Params& p_;
  Place at_;
};

}  // namespace ok
