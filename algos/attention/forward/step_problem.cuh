// A serving step, as its kernel sees it. The rows of a sequence and a KV head are its queries' heads, token by token,
// with no gaps. A tile takes a run of them.
// Constants: BLOCK_KEYS, HAS_PREFIX, IS_INVARIANT, SEGMENT_BLOCKS.
//
// With IS_INVARIANT a row's bits depend on nothing but its own query and keys. Those are cut at fixed places, into
// segments, whose results are folded from the last to the first: by the merge, or by an SM that meets them in turn.
#pragma once
#include "../shared/packing.cuh"
#include "problem.cuh"

namespace ok {

// A sequence is light if one warpgroup holds its rows, and a tile is thin if one warp does.
constexpr int TILE_ROWS = 128, LIGHT_ROWS = 64, THIN_ROWS = 16;

struct RowRun {
  int batch;  // negative if there is none
  int kv_head;
  int first;
  int count;
  int query_start;  // of its sequence, as is the next
  int queries;
  bool has_prefix;  // the shared prefix was met in a pass of its own
};

// Unnormalised rows.
struct Partials {
  float2* softmaxes;  // the largest logit, and the sum of exp(logit - largest)
  float* contexts;
};

// Part p leaves its row r at first_partial + p * rows.count + r.
struct SplitTile {
  RowRun rows;
  int parts;
  int first_partial;
};
static_assert(sizeof(SplitTile) == 9 * sizeof(int), "as in step_workspace.py");

struct StepSplits {
  int heavy_rows;  // the room in `partials` for heavy sequences, and after it for light ones. 0 not to split
  int light_rows;
  int folding_rows;  // and last, that of each SM for the segments that it has met
  SplitTile* tiles;
  Partials partials;
};

// A first launch takes all the batch's queries as one sequence over the prefix. The second goes on from its results.
struct SharedPrefix {
  const int* tokens;  // null for no such launch
  Sequences all_queries;
  int sequences;
  int page_size;
  int most_tokens;
  bool is_this_pass;
  Partials results;  // [token, head]
};

struct Step {
  AttnProblem problem;
  Divisor group_size;
  Divisor kv_heads;
  StepSplits splits;
  SharedPrefix prefix;
};

__forceinline__ StripRow find_row(const Step& step, const RowRun& rows, int row) {
  const auto [query, head] = divide(rows.first + row, step.group_size);
  return {rows.kv_head * step.group_size.value + head, row < rows.count ? query : PAST_ALL_QUERIES};
}

// A warp's 16.
struct WarpRows {
  const Step& step;
  const RowRun& rows;
  int first;

  __forceinline__ StripRow operator[](int row) const { return find_row(step, rows, first + row); }
};

__forceinline__ bool is_prefix_pass(const Step& step) { return HAS_PREFIX && step.prefix.is_this_pass; }

// The keys of the first launch: whole blocks within whole pages, or none if they would not repay the rows that it has
// to leave.
__forceinline__ int keys_of_prefix_pass(const Step& step) {
  const SharedPrefix& prefix = step.prefix;
  if (!HAS_PREFIX || !prefix.tokens) return 0;
  const int tokens = *prefix.tokens, rows = find_sequence(prefix.all_queries, 0).length * step.group_size.value;
  const bool repays = tokens >= 2 * BLOCK_KEYS && float(tokens) * (prefix.sequences - 1) >= 2.f * rows;
  return repays && rows > 0 && tokens <= prefix.most_tokens
             ? (tokens - tokens % prefix.page_size) / BLOCK_KEYS * BLOCK_KEYS
             : 0;
}

struct StepSequence {
  Sequence queries;
  Sequence keys;
  int first_key;  // those before it belong to the first launch
  bool breaks_promise;

  __forceinline__ StepSequence(const Step& step, int index)
      : queries(find_sequence(step.problem.queries, index)), first_key(0), breaks_promise(false) {
    const int shared = keys_of_prefix_pass(step);
    if (is_prefix_pass(step)) {
      keys = {0, shared, true};
      if (!shared) queries.length = 0;
      return;
    }
    keys = find_sequence(step.problem.keys, index);
    if (!HAS_PREFIX || !step.prefix.tokens || !queries.length || !keys.valid) return;
    const ScorePolicy policy(step.problem.rules, index, 0, queries.length, keys.length);
    const int seen_by_all = policy.is_drafting() ? max(keys.length - queries.length, 0) : policy.keys_seen_by(0, 0).end;
    breaks_promise = unsigned(*step.prefix.tokens) > unsigned(seen_by_all);
    // A bad offset elsewhere can leave a good sequence outside the first launch's.
    const Sequence all = find_sequence(step.prefix.all_queries, 0);
    const bool was_met = queries.start >= all.start && queries.start + queries.length <= all.start + all.length;
    if (was_met && !breaks_promise) first_key = shared;
  }

  __forceinline__ int rows(const Step& step) const {
    return is_prefix_pass(step) ? queries.length * step.group_size.value
                                : rows_to_write(step.problem.queries, queries.length) * step.group_size.value;
  }
};

}  // namespace ok
