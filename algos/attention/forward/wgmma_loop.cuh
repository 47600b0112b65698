// The main loop of the Hopper kernels: one warpgroup's 64 queries meet the blocks of keys that come through two rings.
// Constants: CONSUMERS, BLOCK_KEYS, SLAB_BYTES, STAGES, PAGING, and HOLDS_QUERIES: whether Q stays in registers, which
// spares a third of the scores' reads of shared memory.
#pragma once
#include <oprkit/wgmma.cuh>
#include "online_softmax.cuh"
#include "wgmma_pages.cuh"

namespace ok {

constexpr int KEY_BYTES = round_up(HEAD_SIZE * bytes_of<Elem>, SLAB_BYTES);
constexpr int VALUE_BYTES = round_up(VALUE_SIZE * bytes_of<Elem>, SLAB_BYTES);
constexpr int CONTEXT_SUMS = sums_a_thread(VALUE_BYTES / bytes_of<Elem>);

// From global memory, a bias takes longer to arrive than a block's scores do. Wide heads have no registers for it.
constexpr bool LOADS_AHEAD = HAS_BIAS && !STAGES_BIAS && VALUE_SIZE <= 128;

static_assert(STAGES >= 2, "a block's V is still in use while the next one's loads");

using KeyBuffer = SwizzledTile<BLOCK_KEYS, KEY_BYTES, SLAB_BYTES>;
using ValueBuffer = SwizzledTile<BLOCK_KEYS, VALUE_BYTES, SLAB_BYTES>;

// `Shared` has the buffers `k` and `v`, their rings, `scale_by_key`, and with STAGES_BIAS `bias`. The named barriers
// from 1 to CONSUMERS are taken.
template <class Shared, int THREADS, class KeyOperand = Elem, class ValueOperand = Elem> class WarpgroupLoop {
 public:
  __forceinline__ WarpgroupLoop(Shared& shared, int index) : shared_(shared), index_(index) {
    if (index == CONSUMERS - 1) pass_turn();
  }

 protected:
  __forceinline__ int warp_row() const { return 64 * index_ + threadIdx.x / 32 % 4 * STRIP_ROWS; }

  // A turn on the tensor cores is one block's scores and the values of the block before. `q` is read only if the
  // queries are not held. `meanwhile` runs under the last product.
  template <class Softmax, class Queries, class Blocks, class Meanwhile>
  __forceinline__ void attend(float (&context)[CONTEXT_SUMS], Softmax& softmax, const Queries& q,
                              const ScoreRules& rules, const DropoutRule& dropout, const Blocks& blocks, int end_key,
                              Meanwhile meanwhile) {
    float scores[BLOCK_KEYS / 2];
    unsigned weights[BLOCK_KEYS / 4];
    const auto edge = blocks.at(blocks.last(), rules);
    absorb_edge(weights, softmax, q, rules, edge, end_key - edge.first_key);
    softmax.drop(weights, dropout, edge.first_key);

    // The context is rescaled a turn late, under the next block's scores.
    float rescale[2];
    bool was_raised = false;
    BlockTerms<BLOCK_KEYS / 2> terms{};
    const auto load_ahead = [&](int at) {
      if (LOADS_AHEAD && at >= blocks.first) terms = softmax.load_terms(rules, blocks.at(at, rules));
    };
    load_ahead(blocks.previous(blocks.last()));
#pragma unroll 1
    for (int at = blocks.previous(blocks.last()); at >= blocks.first; at = blocks.previous(at)) {
      const auto block = blocks.at(at, rules);
      start_scores(scores, q);
      if (was_raised) scale_rows(context, rescale);
      start_values(context, weights);
      pass_turn();
      if (!LOADS_AHEAD) terms = load_terms(softmax, rules, block);
      wgmma_wait<1>(scores);
      release_keys(scores);
      softmax.apply_rules(scores, terms, rules, block);
      was_raised = softmax.raise_largest(scores, rescale, rules);
      load_ahead(blocks.previous(at));
      wgmma_wait<0>(context);
      shared_.v_ring.release(v_at_);
      softmax.weigh(scores, weights, rules);
      softmax.drop(weights, dropout, block.first_key);
    }

    if (was_raised) scale_rows(context, rescale);
    start_values(context, weights);
    meanwhile();
    wgmma_wait<0>(context);
    shared_.v_ring.release(v_at_);
  }

  __forceinline__ void skip_blocks(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      wait_turn();
      pass_turn();
      shared_.k_ring.wait_full(k_at_);
      shared_.k_ring.release(k_at_);
      shared_.v_ring.wait_full(v_at_);
      shared_.v_ring.release(v_at_);
    }
  }

  // The scores are those of the block's keys from `first` on.
  template <int N> __forceinline__ void release_keys(float (&scores)[N], int first = 0) {
    shared_.scale_by_key(scores, k_at_.stage, first);
    shared_.k_ring.release(k_at_);
  }

  Shared& shared_;
  const int index_;
  unsigned queries_[KEY_BYTES / 8];
  Cursor<STAGES> k_at_;
  Cursor<STAGES> v_at_;

 private:
  // Of the last block of plain scores, only the keys that some query sees are multiplied, in runs of 32.
  template <int KEYS = (ADJUST_SCORES || HAS_SOFTCAP || HAS_BLOCK_MASK ? BLOCK_KEYS : 32), class Softmax, class Queries,
            class Block>
  __forceinline__ void absorb_edge(unsigned (&weights)[BLOCK_KEYS / 4], Softmax& softmax, const Queries& q,
                                   const ScoreRules& rules, Block edge, int seen) {
    if constexpr (KEYS < BLOCK_KEYS) {
      if (seen > KEYS) {
        return absorb_edge<(KEYS + 32 < BLOCK_KEYS ? KEYS + 32 : BLOCK_KEYS)>(weights, softmax, q, rules, edge, seen);
      }
    }
    float scores[KEYS / 2];
    start_scores(scores, q);
    pass_turn();
    const auto front = edge.template front<KEYS>();
    const auto terms = load_terms(softmax, rules, front);
    wgmma_wait<0>(scores);
    release_keys(scores);
    float rescale[2];
    softmax.apply_rules(scores, terms, rules, front);
    softmax.absorb(scores, weights, rescale, rules);
#pragma unroll
    for (int pair = KEYS / 4; pair < BLOCK_KEYS / 4; ++pair) weights[pair] = 0;
  }

  // A staged bias travels with the keys, and so is read before they are released.
  template <class Softmax, class Block>
  __forceinline__ auto load_terms(const Softmax& softmax, const ScoreRules& rules, Block block) {
    auto terms = softmax.load_terms(rules, block);
    if constexpr (STAGES_BIAS) {
      if (is_bias_staged(rules)) terms.bias.read(shared_.bias(k_at_.stage), warp_row());
    }
    return terms;
  }

  template <int N, class Queries> __forceinline__ void start_scores(float (&scores)[N], const Queries& q) {
    shared_.k_ring.wait_full(k_at_);
    if (PAGING == BY_ROWS) fence_async_proxy();  // those copies are ordinary writes
    wait_turn();
    constexpr int DEPTH = round_up(HEAD_SIZE, mma_depth<Elem>);
    if constexpr (HOLDS_QUERIES) {
      start_product_nt<KeyOperand, DEPTH>(scores, queries_, shared_.k[k_at_.stage]);
    } else {
      start_product_nt<KeyOperand, DEPTH>(scores, q, 64 * index_, shared_.k[k_at_.stage]);
    }
  }

  __forceinline__ void start_values(float (&context)[CONTEXT_SUMS], unsigned (&weights)[BLOCK_KEYS / 4]) {
    shared_.v_ring.wait_full(v_at_);
    if (PAGING == BY_ROWS) fence_async_proxy();
    if constexpr (THREADS > 384 && CONTEXT_SUMS > 64) {
      start_product_nn_in_two<ValueOperand>(context, weights, shared_.v[v_at_.stage]);
    } else {
      start_product_nn<ValueOperand>(context, weights, shared_.v[v_at_.stage]);
    }
  }

  // Warpgroups start their products in turn, so that one's softmax runs under another's products.
  __forceinline__ void wait_turn() const { named_barrier_sync<256>(1 + index_); }
  __forceinline__ void pass_turn() const { named_barrier_arrive<256>(index_ == CONSUMERS - 1 ? 1 : 2 + index_); }
};

}  // namespace ok
