// A computing warpgroup of a step. It runs a tile of many rows on wgmma, exactly as wgmma.cuh would, and shares one of
// few with the other warpgroup, on mma.
#pragma once
#include "step_results.cuh"
#include "step_shared.cuh"

namespace ok {

class Consumer : WarpgroupLoop<Shared, THREADS, KeyOperand, ValueOperand> {
 public:
  __forceinline__ Consumer(Shared& shared, const Params& p, int index) : WarpgroupLoop(shared, index), p_(p) {}

  __forceinline__ void compute(const StepTile& tile) {
    is_thin(tile) ? compute_thin(tile, p_.step.problem.rules) : compute_wide(tile, p_.step.problem.rules);
    ++done_;
  }

 private:
  using Softmax = OnlineSoftmax<ValueOperand, IS_QUANTIZED>;

  __forceinline__ Cursor<QUEUED_TILES> slot() const {
    return {int(done_ % QUEUED_TILES), int(done_ / QUEUED_TILES % 2)};
  }
  __forceinline__ Cursor<1> q_turn() const { return {0, int(done_ % 2)}; }

  // Once the queries are in their registers.
  __forceinline__ void scale_queries(Softmax& softmax, const StepTile& tile) {
    const float scale = scale_of_head<KEY_SCALES>(p_.scales.k, tile, StreamState{});
#pragma unroll
    for (int row = 0; IS_QUANTIZED && row < 2; ++row) {
      softmax.scale_row(row, NARROWS_QUERIES ? narrow_query(queries_, row) * scale : scale, p_.step.problem.rules);
    }
  }

  __forceinline__ void release_queries() {
    __syncwarp();
    shared_.q_ring.empty[0].arrive_warp();
  }

  __forceinline__ void take_queries(Softmax& softmax, const WarpRows& rows, const StepTile& tile) {
    constexpr bool ARE_STAGED = is_half_float<QueryElem>, ARE_CHANGED = !ARE_STAGED || NARROWS_QUERIES;
    if (!ARE_STAGED) read_queries<false>(queries_, rows);
    shared_.q_ring.wait_full(q_turn());
    if (ARE_STAGED && (HOLDS_QUERIES || ARE_CHANGED)) shared_.q.read_rows(queries_, warp_row());
    scale_queries(softmax, tile);
    if (!HOLDS_QUERIES && ARE_CHANGED) shared_.q.write_rows(warp_row(), queries_);
    HOLDS_QUERIES ? release_queries() : fence_async_proxy();
  }

  __forceinline__ void compute_wide(const StepTile& tile, const ScoreRules& rules) {
    const WarpRows rows{p_.step, tile, warp_row()};
    const WarpgroupWork& work = shared_.work[slot().stage][index_];
    const Blocks blocks = work.blocks.as_uniform();
    Softmax softmax(p_.step.problem, tile.batch, rows, tile.queries, tile.keys);
    take_queries(softmax, rows, tile);
    float context[CONTEXT_SUMS] = {};
    RowTarget targets[2];
    const auto finish = [&] {
      if (!HOLDS_QUERIES) release_queries();
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float2 summary = softmax.summary(row, rules, rows[own_row(row)].query >= tile.queries);
        targets[row] = end_row(tile, warp_row() + own_row(row), summary, threadIdx.x % 4 == 0);
      }
    };

    skip_blocks(tile.blocks.count_after(blocks));
    if (blocks.is_empty()) {
      finish();
    } else {
      attend(context, softmax, shared_.q, rules, DropoutRule{}, blocks, uniform(work.end_key), finish);
    }
    write_rows(targets, context, uniform(tile.parts > 1 || tile.leads_to_segment()) || is_prefix_pass(p_.step));
    skip_blocks(tile.blocks.count_before(blocks));
  }

  __forceinline__ void write_rows(const RowTarget (&targets)[2], const float (&context)[CONTEXT_SUMS],
                                  bool are_partial) const {
    const auto for_each_pair = [&](auto use) {
#pragma unroll
      for (int e = 0; e < sums_a_thread(VALUE_SIZE); e += 2) {
        const int channel = own_first_column() + column_of(e);
        use(e, channel, targets[row_of(e)].finished(channel, {context[e], context[e + 1]}));
      }
    };
    if (are_partial) {
      return for_each_pair([&](int e, int channel, float2 sums) {
        if (float* const partial = targets[row_of(e)].partial) {
          __stcg(reinterpret_cast<float2*>(partial + channel), sums);
        }
      });
    }
    unsigned pairs[CONTEXT_SUMS / 2] = {};
    for_each_pair([&](int e, int, float2 sums) { pairs[e / 2] = pack_pair<Elem>(sums.x, sums.y); });
#pragma unroll
    for (int row = 0; row < 2; ++row) store_row<VALUE_SIZE>(targets[row].out, pairs, row, targets[row].out);
  }

  __forceinline__ void compute_thin(const StepTile& tile, const ScoreRules& rules) {
    const WarpRows rows{p_.step, tile, 0};
    const Blocks blocks = tile.blocks.as_uniform();
    const int warp = warp_row() / STRIP_ROWS, first_key = warp * THIN_KEYS;
    read_queries<IS_QUANTIZED>(queries_, rows);
    Softmax softmax(p_.step.problem, tile.batch, rows, tile.queries, tile.keys);
    scale_queries(softmax, tile);
    float context[CONTEXT_SUMS] = {};
#pragma unroll 1
    for (int block = blocks.last(); block >= blocks.first; block = blocks.previous(block)) {
      const KeyBlock<THIN_KEYS> own{blocks[block].first_key + first_key};
      float scores[8] = {}, rescale[2];
      unsigned weights[4];
      shared_.k_ring.wait_full(k_at_);
      if (warp < THIN_WARPS) add_thin_scores(scores, queries_, shared_.k[k_at_.stage], first_key);
      __syncwarp();
      release_keys(scores, warp < THIN_WARPS ? first_key : 0);
      softmax.apply_rules(scores, softmax.load_terms(rules, own), rules, own);
      if (softmax.raise_largest(scores, rescale, rules)) scale_rows(context, rescale);
      softmax.weigh(scores, weights, rules);
      shared_.v_ring.wait_full(v_at_);
      const float* const scales = shared_.v_landing.scales[v_at_.stage];
      if (warp < THIN_WARPS) add_thin_values(context, weights, shared_.v[v_at_.stage], first_key, scales + first_key);
      __syncwarp();
      shared_.v_ring.release(v_at_);
    }
    shared_.q_ring.wait_full(q_turn());
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (8 * row >= uniform(tile.count)) break;
      merge_warps(tile, context, row, softmax.summary(row, rules, rows[own_row(row)].query >= tile.queries));
    }
    release_queries();
  }

  __forceinline__ void merge_warps(const StepTile& tile, const float (&context)[CONTEXT_SUMS], int row,
                                   float2 summary) {
    ThinExchange& exchange = shared_.exchange;
    const int warp = warp_row() / STRIP_ROWS, lane = threadIdx.x % 32;
    float factors[THIN_WARPS];
    RowTarget target;
#pragma unroll
    for (int first = 0; first < VALUE_SIZE; first += ThinExchange::CHANNELS) {
      if (row + first > 0) named_barrier_sync<32 * CONSUMER_WARPS>(EXCHANGE_BARRIER);
      if (warp < THIN_WARPS) {
        if (first == 0 && lane % 4 == 0) exchange.softmaxes[warp][own_row(0)] = summary;
        exchange.write(warp, context, row, first);
      }
      named_barrier_sync<32 * CONSUMER_WARPS>(EXCHANGE_BARRIER);
      if (first == 0) target = end_row(tile, 8 * row + warp, exchange.merge_softmaxes(warp, factors), lane == 0);
      if (first + 2 * lane < VALUE_SIZE) target.put(first + 2 * lane, exchange.merge_sums(warp, factors));
    }
  }

  __forceinline__ RowTarget end_row(const StepTile& tile, int row, float2 softmax, bool leads) const {
    shared_.checked[slot().stage].wait(slot().parity);
    if (row >= tile.count) return {};
    if (shared_.is_spoiled[slot().stage]) softmax.y = not_a_number();
    RowTarget target(softmax, softmax.y == 0.f ? 0.f : scale_of_head<VALUE_SCALES>(p_.scales.v, tile, StreamState{}));
    const StepSplits& splits = p_.step.splits;
    const int of_sm = splits.heavy_rows + splits.light_rows + blockIdx.x * splits.folding_rows + row;
    if (tile.follows_segment()) {
      target.go_on_from(splits.partials, of_sm);
      __syncwarp(0xfu << (threadIdx.x & 28));  // the row's lanes, one of which may now overwrite that
    }
    if (tile.parts > 1 || tile.leads_to_segment()) {
      target.leave_in(splits.partials, tile.parts > 1 ? tile.first_partial + tile.part * tile.count + row : of_sm,
                      leads);
    } else {
      target.finish(p_.step, tile, row, leads);
    }
    return target;
  }

  const Params& p_;
  unsigned done_ = 0;  // tiles
};

}  // namespace ok
