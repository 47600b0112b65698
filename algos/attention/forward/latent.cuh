// Attention over a latent or wide head, or over chosen slots, for sm_90a. A tile's 64 rows of 512 sums fill half of an
// SM's registers, so its warpgroups take different jobs on the same rows:
//   the first picks pieces, and loads each one's Q and then its blocks of keys into the same stages;
//   the second holds most of Q in registers, and turns each block into weights, which replace its last slab of K;
//   the other two each multiply those with half of V's channels.
// Three blocks of 576 channels do not fit beside the rest of Q. So a block's first SCARCE_SLABS have a ring of only two,
// and are multiplied last and freed first.
// Two PARTNERS, a cluster, each load half of every block for both.
// Constants: STAGES, STAGE_BYTES, SCARCE_SLABS, HELD_SLABS, SHARED_BYTES, BOX_KEYS (0 if keys load by rows), and those of
// latent_rows.cuh.
#include <oprkit/cluster.cuh>
#include <oprkit/early_start.cuh>
#include <oprkit/wgmma.cuh>
#include "../shared/sequence_map.cuh"
#include "../shared/tile_scheduler.cuh"
#include "latent_rows.cuh"

using namespace ok;

constexpr int HALF_CHANNELS = VALUE_SLABS / 2 * SLAB_CHANNELS;
constexpr bool HAS_SCARCE = SCARCE_SLABS > 0;
static_assert(PARTNERS == 1 || (PARTNERS == 2 && BOX_KEYS > 0));
static_assert(TILE_ROWS == 64 && HALF_CHANNELS <= 256 && STAGES >= 2);
static_assert(!HAS_SCARCE || (SCARCE_SLABS == 2 && HALF_CHANNELS >= 128 && VALUES_ARE_KEYS && BLOCK_KEYS == TILE_ROWS));

struct Params {
  SequenceMap k;
  SequenceMap v;
  AttnProblem problem;
  KeySources sources;
  Division division;
  Records records;
  TensorRef max_logits;
  bool hides_softmax;  // the values' product then waits, to run under the next block's
  int query_lines;     // of 128 bytes, if all of q is to be prefetched
  StreamState state;
};

using ScarceRows = Slabs<TILE_ROWS, 0, SCARCE_SLABS>;
using KeyRows = Slabs<BLOCK_KEYS, SCARCE_SLABS, BLOCK_SLABS>;
using QueryRows = Slabs<TILE_ROWS, SCARCE_SLABS, KEY_SLABS>;
using UnheldQueries = Slabs<TILE_ROWS, HELD_SLABS, KEY_SLABS>;
using WeightRows = SwizzledTile<TILE_ROWS, 2 * BLOCK_KEYS, 2 * BLOCK_KEYS>;
static_assert(sizeof(QueryRows) <= STAGE_BYTES && sizeof(KeyRows) <= STAGE_BYTES);

// A block's place in both rings.
struct Place {
  Cursor<STAGES> main;
  Cursor<2> scarce;

  __forceinline__ void advance() { main.advance(), scarce.advance(); }
};

struct Shared {
  static constexpr int SLAB = TILE_ROWS * SLAB_BYTES, SCARCE_AT = STAGES * STAGE_BYTES, UNHELD_AT = SCARCE_AT + 2 * SCARCE_SLABS * SLAB;

  alignas(1024) char room[UNHELD_AT + (KEY_SLABS - HELD_SLABS) * SLAB];
  KeyFactors factors[STAGES];
  float rescales[STAGES][TILE_ROWS];
  float last_factors[TILE_ROWS];
  TileQueue<Piece, 3> pieces;
  Ring<STAGES> ring;
  Ring<2> scarce_ring;
  Barrier scored[STAGES];
  Barrier weighed[STAGES];
  Ring<1> ending;

  template <class Rows> __forceinline__ Rows& at(int byte) { return *reinterpret_cast<Rows*>(room + byte); }
  __forceinline__ KeyRows& keys(const Place& place) { return at<KeyRows>(place.main.stage * STAGE_BYTES); }
  __forceinline__ QueryRows& queries(const Place& place) { return at<QueryRows>(place.main.stage * STAGE_BYTES); }
  __forceinline__ ScarceRows& scarce(const Place& place) { return at<ScarceRows>(SCARCE_AT + place.scarce.stage * SCARCE_SLABS * SLAB); }
  __forceinline__ UnheldQueries& unheld_queries() { return at<UnheldQueries>(UNHELD_AT); }
  __forceinline__ WeightRows& weights(const Place& place) { return *static_cast<WeightRows*>(slab(place, KEY_SLABS - 1)); }

  __forceinline__ void* slab(const Place& place, int index) {
    return index < SCARCE_SLABS ? scarce(place).slabs[0] + index * SLAB : keys(place).slabs[0] + (index - SCARCE_SLABS) * BLOCK_KEYS * SLAB_BYTES;
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ int warp_row() { return threadIdx.x / 32 % 4 * STRIP_ROWS; }

__forceinline__ void load_box_for_partners(void* target, const TensorMap& map, int channel, const BoxCorner& c, Barrier& done) {
  if constexpr (PARTNERS == 1) return load_box(target, map, channel, c, done);
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(target)),
      "l"(&map), "r"(channel), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(shared_address(&done)), "h"((unsigned short)3)
      : "memory");
}

// Each of its threads arrives once at each of a block's barriers.
class Loader {
 public:
  __forceinline__ Loader(Shared& shared, const Params& p) : shared_(shared), p_(p) {}

  __forceinline__ void load(const Piece& piece) {
    if (piece.first_key >= piece.end_key) return;
    prefetch_lookup(p_.sources, p_.division, piece);
    load_queries(piece, shared_.queries(at_), shared_.ring, at_.main);
    if (HAS_SCARCE) load_queries(piece, shared_.scarce(at_), shared_.scarce_ring, at_.scarce);
    at_.advance();
#pragma unroll 1
    for (int key = piece.first_key; key < piece.end_key; key += BLOCK_KEYS, at_.advance()) {
      if constexpr (BOX_KEYS > 0) {
        load_boxes(piece, key);
      } else {
        load_rows(piece, key);
      }
    }
    if (WIDENS) widen_previous<0>();
  }

 private:
  static __forceinline__ int& spoils(const Piece& queued) { return const_cast<int&>(queued.is_spoiled); }

  // The copies hold the phase open, and the arrival publishes the thread's ordinary writes.
  static __forceinline__ void arrive_with_copies(Barrier& landed) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
    landed.arrive();
  }

  template <class Rows, int COUNT> __forceinline__ void load_queries(const Piece& piece, Rows& rows, Ring<COUNT>& ring, const Cursor<COUNT>& at) {
    ring.wait_empty(at);
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < TILE_ROWS; row += 16) {
      const auto [head, query] = find_row(p_.problem, p_.division, piece.kv_head, piece.first_row + row);
      const Elem* const source = element<Elem>(p_.problem.q, piece.batch, piece.query_start + query, head);
      rows.template copy_head<0, HEAD_SIZE>(row, source, query < piece.queries);
    }
    arrive_with_copies(ring.full[at.stage]);
  }

  // A thread has one box of one slab. A warp issues its boxes one by one, so they are dealt round the warps.
  __forceinline__ void load_boxes(const Piece& piece, int first_key) {
    constexpr int BOXES = BLOCK_KEYS / (BOX_KEYS ? BOX_KEYS : BLOCK_KEYS);
    constexpr int SLABS = KEY_SLABS + (VALUES_ARE_KEYS ? 0 : ceil_div(VALUE_SIZE, SLAB_CHANNELS));
    const int box = threadIdx.x % 32 * 4 + threadIdx.x / 32, slab = box / BOXES, row = box % BOXES * BOX_KEYS, key = first_key + row;
    const int found = look_up(p_.sources, p_.division, piece, key);
    const TokenPlace place = place_key(p_.sources, piece, key, found, p_.state, spoils(piece));
    const SequenceMap& tensor = VALUES_ARE_KEYS || slab < KEY_SLABS ? p_.k : p_.v;
    const int length = place.valid ? min(piece.seen.end - key, BOX_KEYS) : 0, channel = (slab < KEY_SLABS ? slab : slab - KEY_SLABS) * SLAB_CHANNELS;
    const BoxCorner from = find_corner(tensor, place.valid * place.outer, piece.kv_head, place.valid * place.row, length, 0);
    const bool is_own = box % PARTNERS == blockIdx.x % PARTNERS;
    const auto load = [&](Barrier& landed, bool has_box) {
      landed.arrive_expecting(has_box * BOX_KEYS * SLAB_BYTES);
      void* const target = static_cast<char*>(shared_.slab(at_, slab)) + row * SLAB_BYTES;
      if (has_box && is_own) load_box_for_partners(target, tensor.map, channel, from, landed);
      __syncwarp();
    };
    shared_.ring.wait_empty(at_.main);
    load(shared_.ring.full[at_.main.stage], slab >= SCARCE_SLABS && slab < SLABS);
    if constexpr (HAS_SCARCE) {
      if (is_own && slab < SCARCE_SLABS) prefetch_box(tensor.map, channel, from);
      shared_.scarce_ring.wait_empty(at_.scarce);
      load(shared_.scarce_ring.full[at_.scarce.stage], slab < SCARCE_SLABS);
    }
  }

  // Bytes are widened a block late, under the next block's copies.
  __forceinline__ void load_rows(const Piece& piece, int first_key) {
    const RowLoader<128> rows(p_.sources, p_.division, piece, first_key);
    shared_.ring.wait_empty(at_.main);
    rows.copy(shared_.keys(at_), p_.problem, p_.state, spoils(piece));
    if (HAS_SCARCE) rows.prefetch<SCARCE_SLABS>(p_.problem);
    rows.read_factors(shared_.factors[at_.main.stage], p_.state);
    WIDENS ? end_copy_group() : arrive_with_copies(shared_.ring.full[at_.main.stage]);
    if (WIDENS && first_key != piece.first_key) widen_previous<1>();
    if constexpr (HAS_SCARCE) {
      int spoiled_already;
      shared_.scarce_ring.wait_empty(at_.scarce);
      rows.copy(shared_.scarce(at_), p_.problem, StreamState{}, spoiled_already);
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
      fence_async_proxy();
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
      reinterpret_cast<UnheldQueries&>(rows.slabs[(HELD_SLABS - SCARCE_SLABS) * (KEY_SLABS > HELD_SLABS)]).read_rows(unheld, warp_row());
      shared_.unheld_queries().write_rows(warp_row(), unheld);
    }
    rows.read_rows(reinterpret_cast<unsigned(&)[(HELD_SLABS - SCARCE_SLABS) * PAIRS_A_SLAB]>(queries[SCARCE_SLABS * PAIRS_A_SLAB]), warp_row());
    if constexpr (HAS_SCARCE) {
      shared_.scarce_ring.wait_full(at_.scarce);
      shared_.scarce(at_).read_rows(reinterpret_cast<unsigned(&)[2 * PAIRS_A_SLAB]>(queries), warp_row());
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

  template <int SLAB, int BYTE = 0> __forceinline__ void multiply_slab(float (&scores)[BLOCK_KEYS / 2], const unsigned* queries) {
    if constexpr (BYTE < SLAB_BYTES && SLAB * SLAB_BYTES + BYTE < 2 * HEAD_SIZE) {
      constexpr bool ADDS = SLAB < KEY_SLABS - 1 || BYTE > 0;
      constexpr int FIRST = SLAB < SCARCE_SLABS ? 0 : SCARCE_SLABS;
      const auto keys = describe_operand<BLOCK_KEYS, SLAB_BYTES>(shared_.slab(at_, FIRST), (SLAB - FIRST) * BLOCK_KEYS * SLAB_BYTES + BYTE);
      if constexpr (SLAB < HELD_SLABS) {
        Wgmma<BLOCK_KEYS>::template register_a<Elem, ADDS, false>(scores, queries + SLAB * PAIRS_A_SLAB + BYTE / 8, keys);
      } else {
        const auto unheld = describe_operand<TILE_ROWS, SLAB_BYTES>(&shared_.unheld_queries(), (SLAB - HELD_SLABS) * Shared::SLAB + BYTE);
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
      release();
    }
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      shared_.weighed[at_.main.stage].wait(at_.main.parity);
      take(factors, shared_.rescales[at_.main.stage]);
      if (__any_sync(WHOLE_WARP, factors[0] != 1.f || factors[1] != 1.f)) scale_rows(context, factors);
      if (p_.hides_softmax && blocks > 1) {
        Cursor<STAGES> next = at_.main;
        next.advance();
        shared_.scored[next.stage].wait(next.parity);
      }
      multiply(context);
      release();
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

  __forceinline__ void release() {
    if (HAS_SCARCE && half_ == 0) release(shared_.scarce_ring, at_.scarce);
    release(shared_.ring, at_.main);
    at_.advance();
  }

  template <int COUNT> static __forceinline__ void release(Ring<COUNT>& ring, Cursor<COUNT> at) {
    PARTNERS == 1 ? ring.release_by_lanes(at) : release_in_cluster<PARTNERS>(ring, at);
  }

  // 128 channels an instruction, as in start_product_nn_in_two.
  template <int FIRST = 0> __forceinline__ void multiply(float (&context)[HALF_CHANNELS / 2]) {
    constexpr int WIDTH = HALF_CHANNELS - FIRST < 128 ? HALF_CHANNELS - FIRST : 128;
    const void* const values = shared_.slab(at_, FIRST_VALUE_SLAB + (half_ * HALF_CHANNELS + FIRST) / SLAB_CHANNELS);
    if (FIRST == 0) pin(context), wgmma_fence();
#pragma unroll
    for (int key = 0; key < BLOCK_KEYS; key += mma_depth<Elem>) {
      Wgmma<WIDTH>::template shared_a<Elem, true, false, true>(reinterpret_cast<float(&)[WIDTH / 2]>(context[FIRST / 2]),
                                                              describe_operand<TILE_ROWS, 2 * BLOCK_KEYS>(&shared_.weights(at_), 2 * key),
                                                              describe_operand<BLOCK_KEYS, SLAB_BYTES>(values, key * SLAB_BYTES));
    }
    if constexpr (FIRST + WIDTH < HALF_CHANNELS) {
      multiply<FIRST + WIDTH>(context);
    } else {
      wgmma_commit();
      wgmma_wait<0>(context);
    }
  }

  Shared& shared_;
  const Params& p_;
  const int half_;
  Place at_;
  Cursor<1> ending_at_;
};

extern "C" __global__ void __launch_bounds__(512, 1) __cluster_dims__(PARTNERS, 1, 1) attention_latent(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    if (BOX_KEYS > 0) prefetch_map(p.k.map), prefetch_map(p.v.map);
    shared.pieces.init(15);
    constexpr int RELEASES_A_HALF = PARTNERS == 1 ? 128 : 4 * PARTNERS;
    shared.ring.init(128, 2 * RELEASES_A_HALF), shared.scarce_ring.init(128, RELEASES_A_HALF);
    for (int stage = 0; stage < STAGES; ++stage) shared.scored[stage].init(4), shared.weighed[stage].init(128);
    shared.ending.init(128, 256);
    publish_barrier_init();
  }
  PARTNERS == 1 ? __syncthreads() : sync_cluster();
  wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<32>();
    Loader loader(shared, p);
    const auto load = [&](const Piece& piece) { loader.load(piece); };
    if (warp == 0) {
      PiecePicker picker(p.problem, p.division, p.records, threadIdx.x == 0);
      shared.pieces.fill([&] { return picker.next(); }, load);
    } else {
      shared.pieces.for_each_in_place(load);
    }
    wait_for_copies();
  } else if (warp < 8) {
    grow_registers<160>();
    Scorer scorer(shared, p);
    shared.pieces.for_each_in_place([&](const Piece& piece) { scorer.score(piece); });
  } else {
    grow_registers<160>();
    const int thread = blockIdx.x * 256 + threadIdx.x - 256, threads = gridDim.x * 256;
    // DRAM is idle while the first piece is picked.
    for (int line = thread; line < p.query_lines; line += threads) prefetch_line(reinterpret_cast<size_t>(p.problem.q.data) + 128ull * line);
    tend_to_batch(p.problem, p.state, thread, threads);
    if (HAS_KEY_SLOTS) report_bad_lengths(p.division.users.lengths, p.state, thread, threads);
    Summer summer(shared, p, warp / 4 - 2);
    shared.pieces.for_each_in_place([&](const Piece& piece) { summer.sum(piece); });
  }
  if (PARTNERS > 1) sync_cluster();  // a partner may still signal to this block
}
