// Attention over a latent or wide head, or over chosen slots, for sm_90a. A tile's 64 rows of 512 sums fill half of an
// SM's registers, so its warpgroups take different jobs on the same rows:
//   the first picks pieces, and loads each one's Q and then its blocks of keys into the same stages;
//   the second holds most of Q in registers, and turns each block into weights, which replace its last slab of K;
//   the other two each multiply those with half of V's channels, and at the end merge what was cut.
// Constants: those of latent_shared.cuh and latent_rows.cuh.
#include <oprkit/cluster.cuh>
#include <oprkit/early_start.cuh>
#include <oprkit/wgmma.cuh>
#include "latent_loader.cuh"
#include "latent_rows.cuh"

using namespace ok;

enum NamedBarrier { PIECES_DONE = 1, ALL_MET, EXCHANGE };
constexpr int WHO_MEETS = 32 + MERGING_THREADS, WHO_COMPUTES = WHO_MEETS + 128;  // with the warp that picks

__forceinline__ int warp_row() { return threadIdx.x / 32 % 4 * STRIP_ROWS; }

class Scorer {
 public:
  __forceinline__ Scorer(Shared& shared, const Params& p) : shared_(shared), p_(p) {}

  __forceinline__ void score(const Piece& piece) {
    const PieceStrip strip{p_.problem, p_.division, piece, warp_row()};
    const int first_key = uniform(piece.first_key), end_key = uniform(piece.end_key);
    unsigned queries[HELD_SLABS * PAIRS_A_SLAB] = {};
    PieceSoftmax softmax(strip);
    if (first_key < end_key) take_queries(queries);
#pragma unroll 1
    for (int key = first_key; key < end_key; key += BLOCK_KEYS, at_.advance()) {
      float scores[BLOCK_KEYS / 2], rescale[2];
      unsigned weights[BLOCK_KEYS / 4];
      multiply(scores, queries);
      softmax.absorb(scores, weights, rescale, shared_.factors[at_.main.stage], p_.problem.rules, key);
      shared_.scored[at_.main.stage].wait(at_.main.parity);  // no warp still reads the slab
      shared_.weights(at_).write_rows_often(warp_row(), weights);
      pass_on(shared_.rescales[at_.main.stage], rescale);
      shared_.weighed[at_.main.stage].arrive();
    }
    float factors[2];
    softmax.finish(factors, strip, p_.records, p_.max_logits, piece.is_spoiled, true);
    shared_.ending.wait_empty(ending_at_);
    pass_on(shared_.last_factors, factors);
    shared_.ending.full[0].arrive();
    ending_at_.advance();
  }

 private:
  static constexpr int PAIRS_A_SLAB = SLAB_BYTES / 8;

  static __forceinline__ void pass_on(float (&by_row)[TILE_ROWS], const float (&own)[2]) {
    if (const int row = threadIdx.x % 4; row < 2) by_row[warp_row() + own_row(row)] = row ? own[1] : own[0];
  }

  // A warp reads and writes only its own rows.
  __forceinline__ void take_queries(unsigned (&queries)[HELD_SLABS * PAIRS_A_SLAB]) {
    QueryRows& rows = shared_.queries(at_);
    shared_.ring.wait_full(at_.main);
    if constexpr (KEY_SLABS > HELD_SLABS) {
      unsigned unheld[(KEY_SLABS - HELD_SLABS) * PAIRS_A_SLAB + (KEY_SLABS == HELD_SLABS)];
      reinterpret_cast<UnheldQueries&>(rows.slabs[(HELD_SLABS - SCARCE_SLABS) * (KEY_SLABS > HELD_SLABS)])
          .read_rows(unheld, warp_row());
      shared_.unheld_queries().write_rows(warp_row(), unheld);
    }
    rows.read_rows(reinterpret_cast<unsigned (&)[(HELD_SLABS - SCARCE_SLABS) * PAIRS_A_SLAB]>(
                       queries[SCARCE_SLABS * PAIRS_A_SLAB]),
                   warp_row());
    if constexpr (HAS_SCARCE) {
      shared_.scarce_ring.wait_full(at_.scarce);
      shared_.scarce(at_).read_rows(reinterpret_cast<unsigned (&)[2 * PAIRS_A_SLAB]>(queries), warp_row());
    }
    fence_async_proxy();
    __syncwarp();
    shared_.scored[at_.main.stage].arrive_warp();
    shared_.weighed[at_.main.stage].arrive();
    at_.advance();
  }

  // From the last slab, which the weights will replace, to the first. `scored` is signalled a slab early, so that the
  // products that wait for it follow without a gap.
  __forceinline__ void multiply(float (&scores)[BLOCK_KEYS / 2], const unsigned* queries) {
    wait_for_keys(shared_.ring, at_.main);
    wgmma_fence();
    multiply_slab<KEY_SLABS - 1>(scores, queries);
    wgmma_commit();
    wgmma_wait<(KEY_SLABS > 1)>();
    shared_.scored[at_.main.stage].arrive_warp();
    wgmma_wait<0>(scores);
  }

  template <int COUNT> static __forceinline__ void wait_for_keys(Ring<COUNT>& ring, const Cursor<COUNT>& at) {
    ring.wait_full(at);
    if (BOX_KEYS == 0) fence_async_proxy();  // those copies are ordinary writes
  }

  template <int SLAB, int BYTE = 0>
  __forceinline__ void multiply_slab(float (&scores)[BLOCK_KEYS / 2], const unsigned* queries) {
    if constexpr (BYTE < SLAB_BYTES && SLAB * SLAB_BYTES + BYTE < 2 * HEAD_SIZE) {
      constexpr bool ADDS = SLAB < KEY_SLABS - 1 || BYTE > 0;
      constexpr int FIRST = SLAB < SCARCE_SLABS ? 0 : SCARCE_SLABS;
      const auto keys = describe_operand<BLOCK_KEYS, SLAB_BYTES>(shared_.slab(at_, FIRST),
                                                                 (SLAB - FIRST) * BLOCK_KEYS * SLAB_BYTES + BYTE);
      if constexpr (SLAB < HELD_SLABS) {
        Wgmma<BLOCK_KEYS>::template register_a<Elem, ADDS, false>(scores, queries + SLAB * PAIRS_A_SLAB + BYTE / 8,
                                                                  keys);
      } else {
        const auto unheld = describe_operand<TILE_ROWS, SLAB_BYTES>(&shared_.unheld_queries(),
                                                                    (SLAB - HELD_SLABS) * Shared::SLAB + BYTE);
        Wgmma<BLOCK_KEYS>::template shared_a<Elem, ADDS>(scores, unheld, keys);
      }
      multiply_slab<SLAB, BYTE + 32>(scores, queries);
    } else if constexpr (SLAB > 0) {
      if (SLAB == SCARCE_SLABS) wgmma_commit(), wait_for_keys(shared_.scarce_ring, at_.scarce), wgmma_fence();
      if (SLAB == 1) wgmma_commit();
      multiply_slab<SLAB - 1>(scores, queries);
    }
  }

  Shared& shared_;
  const Params& p_;
  Place at_;
  Cursor<1> ending_at_;
};

class Summer {
 public:
  __forceinline__ Summer(Shared& shared, const Params& p, int half) : shared_(shared), p_(p), half_(half) {}

  __forceinline__ void sum(const Piece& piece) {
    float context[HALF_CHANNELS / 2] = {}, factors[2];
    int blocks = uniform(piece.end_key - piece.first_key) / BLOCK_KEYS;
    if (blocks > 0) {  // the stage of Q
      shared_.weighed[at_.main.stage].wait(at_.main.parity);
      release_scarce(), release_main();
    }
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      shared_.weighed[at_.main.stage].wait(at_.main.parity);
      take(factors, shared_.rescales[at_.main.stage]);
      if (__any_sync(WHOLE_WARP, factors[0] != 1.f || factors[1] != 1.f)) scale_rows(context, factors);
      fence_async_proxy();  // for the weights. The scorer has no time to spare
      if (p_.hides_softmax && blocks > 1) wait_for_next_scores();
      pin(context);
      start_product<0>(context);
      if constexpr (HALF_CHANNELS > 128) start_product<128>(context);
      wgmma_wait<(HALF_CHANNELS > 128)>();
      release_scarce();
      wgmma_wait<0>(context);
      release_main();
    }
    shared_.ending.wait_full(ending_at_);
    take(factors, shared_.last_factors);
    shared_.ending.release_by_lanes(ending_at_);
    write_context(context, factors, half_ * HALF_CHANNELS, {p_.problem, p_.division, piece, warp_row()}, p_.records);
  }

 private:
  static __forceinline__ void take(float (&own)[2], const float (&by_row)[TILE_ROWS]) {
    own[0] = by_row[warp_row() + own_row(0)], own[1] = by_row[warp_row() + own_row(1)];
  }

  __forceinline__ void wait_for_next_scores() {
    Cursor<STAGES> next = at_.main;
    next.advance();
    shared_.scored[next.stage].wait(next.parity);
  }

  __forceinline__ void release_scarce() {
    if (HAS_SCARCE && half_ == 0) release(shared_.scarce_ring, at_.scarce);
  }

  __forceinline__ void release_main() {
    release(shared_.ring, at_.main);
    at_.advance();
  }

  template <int COUNT> static __forceinline__ void release(Ring<COUNT>& ring, Cursor<COUNT> at) {
    if (PARTNERS == 2 && threadIdx.x % 32 == 0) arrive_in_block(ring.empty[at.stage], blockIdx.x % 2 ^ 1);
    __syncwarp();
    ring.release_by_lanes(at);
  }

  // 128 channels an instruction, as in start_product_nn_in_two.
  template <int FIRST> __forceinline__ void start_product(float (&context)[HALF_CHANNELS / 2]) {
    constexpr int WIDTH = HALF_CHANNELS - FIRST < 128 ? HALF_CHANNELS - FIRST : 128;
    const void* const values = shared_.slab(at_, FIRST_VALUE_SLAB + (half_ * HALF_CHANNELS + FIRST) / SLAB_CHANNELS);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < BLOCK_KEYS; key += mma_depth<Elem>) {
      Wgmma<WIDTH>::template shared_a<Elem, true, false, true>(
          reinterpret_cast<float (&)[WIDTH / 2]>(context[FIRST / 2]),
          describe_operand<TILE_ROWS, 2 * BLOCK_KEYS>(&shared_.weights(at_), 2 * key),
          describe_operand<BLOCK_KEYS, SLAB_BYTES>(values, key * SLAB_BYTES));
    }
    wgmma_commit();
  }

  Shared& shared_;
  const Params& p_;
  const int half_;
  Place at_;
  Cursor<1> ending_at_;
};

// By the warp that picks.
__forceinline__ void meet_other_blocks(Cuts& cuts, const Params& p, BlockCounters& counters) {
  const bool leads = threadIdx.x == 0, waits = leads && cuts.announce(p.division, p.records, counters);
  __syncwarp();
  named_barrier_sync<WHO_COMPUTES>(PIECES_DONE);
  if (leads) cuts.share = counters.meet(waits);
  __syncwarp();
  named_barrier_arrive<WHO_MEETS>(ALL_MET);
}

// All four warps run one copy of this code, so that they share its first fetch.
__forceinline__ void pick_and_load(Shared& shared, const Params& p, int warp) {
  BlockCounters& counters = *reinterpret_cast<BlockCounters*>(p.state.counters);
  PiecePicker picker(p.problem, p.division, p.records, shared.cuts, counters, threadIdx.x == 0);
  Loader loader(shared, p);
  auto& [queued, ring] = shared.pieces;
  for (Cursor<3> at;; ring.release_by_lanes(at)) {
    if (warp == 0) {
      const Piece picked = picker.next();
      ring.wait_empty(at);
      if (elect_one()) queued[at.stage] = picked;
      __syncwarp();
      ring.full[at.stage].arrive();
    }
    ring.wait_full(at);
    if (uniform(queued[at.stage].batch) < 0) break;
    loader.load(queued[at.stage]);
  }
  wait_for_copies();
  if (warp == 0 && shared.cuts.may_exist) meet_other_blocks(shared.cuts, p, counters);
  if (threadIdx.x == 0) shared.cuts.leave(p.records, counters);
}

extern "C" __global__ void __launch_bounds__(512, 1) __cluster_dims__(PARTNERS, 1, 1)
    attention_latent(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    if (BOX_KEYS > 0) prefetch_map(p.k.map), prefetch_map(p.v.map);
    shared.pieces.init(16);
    constexpr int RELEASES_A_HALF = 128 + 4 * (PARTNERS - 1);  // the block's own lanes, and its partner's warps
    shared.ring.init(128, 2 * RELEASES_A_HALF), shared.scarce_ring.init(128, RELEASES_A_HALF);
    for (int stage = 0; stage < STAGES; ++stage) shared.scored[stage].init(4), shared.weighed[stage].init(128);
    shared.ending.init(128, 256);
    publish_barrier_init();
  }
  PARTNERS == 1 ? __syncthreads() : sync_cluster();
  wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<32>();
    pick_and_load(shared, p, warp);
  } else if (warp < 8) {
    grow_registers<160>();
    Scorer scorer(shared, p);
    shared.pieces.for_each_in_place([&](const Piece& piece) { scorer.score(piece); });
    if (shared.cuts.may_exist) named_barrier_arrive<WHO_COMPUTES>(PIECES_DONE);
  } else {
    grow_registers<160>();
    const int thread = blockIdx.x * 256 + threadIdx.x - 256, threads = gridDim.x * 256;
    tend_to_batch(p.problem, p.state, thread, threads);
    if (HAS_KEY_SLOTS) report_bad_lengths(p.division.users.lengths, p.state, thread, threads);
    Summer summer(shared, p, warp / 4 - 2);
    shared.pieces.for_each_in_place([&](const Piece& piece) { summer.sum(piece); });
    if (shared.cuts.may_exist) {
      named_barrier_sync<WHO_COMPUTES>(PIECES_DONE);
      named_barrier_sync<WHO_MEETS>(ALL_MET);
      merge_cut_units(p, shared.cuts.share, shared.room, EXCHANGE);
    }
  }
  if (PARTNERS > 1) sync_cluster();  // a partner may still signal to this block
}
