// How the latent kernels share out their work, from lengths that only the device knows.
//
// A sequence's rows are its queries' heads of one KV head, query by query. A team of blocks takes a run of tiles of
// those, a unit, and reads the same keys at the same time, so that L2 serves all but the first. The units' blocks of
// keys lie on one line, and each team gets an equal stretch of it. A unit that spans stretches is cut into pieces, each
// of which leaves a record for latent_merge.cuh.
// Constants: TILE_ROWS, BLOCK_KEYS, HAS_KEY_SLOTS, and PARTNERS: so many of a team's blocks must meet the very same keys.
#pragma once
#include "../shared/packing.cuh"
#include "problem.cuh"
#include "slot_users.cuh"

namespace ok {

// In blocks of keys: starting a unit, cutting one of many rows, and the shortest stretch.
constexpr int START_COST = 2, CUT_COST = 6, SHORTEST_STRETCH = 2;

struct Division {
  Divisor rows_a_query;  // its heads, and with `key_slots` the rest of their unit
  Divisor team;
  int teams;
  int kv_heads;
  SlotUsers users;
};

// The unit that a team starts and does not finish. If there is none, it has no pieces.
struct alignas(32) CutUnit {
  int pieces;
  int batch;
  int kv_head;
  int first_row;
  int query_start;
  int queries_to_write;
};

// A team has two: that of its first piece, and that of its last. All is null if no unit may be cut.
struct Records {
  CutUnit* cuts;      // [team]
  float2* softmaxes;  // [team][2][row]
  float* contexts;    // [team][2][row][channel]
  int rows;
};

// What one block does of a unit. `batch` is negative if there is no more.
struct Piece {
  int batch;
  int kv_head;
  int first_row;
  int query_start;
  int queries;
  int key_start;
  int keys;
  KeyRange seen;
  int first_key;
  int end_key;
  int first_record_row;  // negative if the unit is whole
  int is_spoiled;
};

__forceinline__ StripRow find_row(const AttnProblem& problem, const Division& division, int kv_head, int row) {
  const auto [query, within] = divide(row, division.rows_a_query);
  const int first_head = kv_head * problem.group_size;
  return within < problem.group_size ? StripRow{first_head + within, query} : StripRow{first_head, PAST_ALL_QUERIES};
}

// Of a row whose softmax is complete. `max_logits` has the axes of lse, and is null if unwanted.
__forceinline__ void write_statistics(const AttnProblem& problem, const TensorRef& max_logits, int batch, int head, int token,
                                      const float2& softmax, float lse) {
  if (problem.lse.data) *element<float>(problem.lse, batch, head, token) = lse;
  if (HAS_KEY_SLOTS && max_logits.data) *element<float>(max_logits, batch, head, token) = softmax.y > 0.f ? softmax.x : lse;
}

// By one whole warp.
class PiecePicker {
 public:
  // For one thread of a block, `is_writer` is set.
  __forceinline__ PiecePicker(const AttnProblem& problem, const Division& division, const Records& records, bool is_writer)
      : problem_(problem), division_(division), records_(records), is_writer_(is_writer) {
    int total = 0, largest = 1;
#pragma unroll 2
    for (int sequence = threadIdx.x % 32; sequence < problem.queries.batch; sequence += 32) {
      const Work work = measure(sequence);
      total += work.length(), largest = max(largest, work.units ? work.cost : 0);
    }
    total = __reduce_add_sync(WHOLE_WARP, total), largest = __reduce_max_sync(WHOLE_WARP, largest);
    // Equal units are not cut for a small gain.
    const int even = max(ceil_div(total, division.teams), SHORTEST_STRETCH), uncut = round_up(even, largest);
    stretch_ = uncut <= even + min(CUT_COST, 1 + records.rows / 8) + even / 32 ? uncut : even;
    at_ = min(own_team() * stretch_, total), end_ = min(at_ + stretch_, total);
    if (at_ < end_) find_first_sequence();
    note_cut({});
  }

  __forceinline__ Piece next() {
#pragma unroll 1
    while (at_ < end_) {
      const Work work = measure(sequence_);
      if (at_ >= start_ + work.length()) {
        start_ += work.length(), ++sequence_;
        continue;
      }
      const int unit = unsigned(at_ - start_) / work.cost, blocks = work.cost - START_COST;
      const int first = start_ + unit * work.cost + START_COST, from = max(at_ - first, 0);
      at_ = first + blocks;
      if (first >= end_ || (from && !records_.cuts)) continue;
      const int to = records_.cuts ? min(end_ - first, blocks) : blocks;
      Piece piece = make_piece(unit, work.units);
      if (!from && to < blocks) {
        const int pieces = unsigned(at_ - 1) / stretch_ + 1 - own_team();
        note_cut({pieces, sequence_, piece.kv_head, piece.first_row, piece.query_start, rows_to_write(problem_.queries, piece.queries)});
      }
      if (partners_first_row(piece.first_row) >= count_rows(piece.queries)) continue;
      if (from || to < blocks) narrow(piece, from, to, blocks);
      return piece;
    }
    return {-1};
  }

 private:
  // A sequence's units count as equal. Where they are not, `make_piece` pairs long ones with short ones.
  struct Work {
    int units;
    int cost;

    __forceinline__ int length() const { return units * cost; }
  };

  __forceinline__ int own_team() const { return divide(blockIdx.x, division_.team).whole; }
  __forceinline__ int own_member() const { return divide(blockIdx.x, division_.team).rest; }
  __forceinline__ int count_rows(int queries) const { return rows_to_write(problem_.queries, queries) * division_.rows_a_query.value; }

  static __forceinline__ int partners_first_row(int first_row) { return first_row - blockIdx.x % PARTNERS * TILE_ROWS; }

  __forceinline__ Sequence find_keys(int sequence) const {
    if (HAS_KEY_SLOTS && !has_slots(division_.users, sequence)) return {0, 0, is_valid_user(division_.users, sequence)};
    return find_sequence(problem_.keys, sequence);
  }

  __forceinline__ Work measure(int sequence) const {
    const int queries = find_sequence(problem_.queries, sequence).length, keys = find_keys(sequence).length;
    const KeyRange seen = ScorePolicy(problem_.rules, sequence, 0, queries, keys).keys_seen_by(queries / 2, queries / 2);
    const int units_a_head = divide(ceil_div(count_rows(queries), TILE_ROWS) + division_.team.value - 1, division_.team).whole;
    return {units_a_head * division_.kv_heads, START_COST + max(ceil_div(seen.end - seen.begin, BLOCK_KEYS), 1)};
  }

  __forceinline__ void find_first_sequence() {
#pragma unroll 1
    for (;; sequence_ += 32) {
      const int own = sequence_ + threadIdx.x % 32, length = own < problem_.queries.batch ? measure(own).length() : 0;
      const int end = start_ + running_sum(length), passed = __popc(__ballot_sync(WHOLE_WARP, end <= at_));
      start_ = __shfl_sync(WHOLE_WARP, passed < 32 ? end - length : end, min(passed, 31));
      if (passed < 32) return void(sequence_ += passed);
    }
  }

  __forceinline__ void note_cut(const CutUnit& cut) const {
    if (records_.cuts && is_writer_ && own_member() == 0) records_.cuts[own_team()] = cut;
  }

  __forceinline__ Piece make_piece(int unit, int units) const {
    const Sequence queries = find_sequence(problem_.queries, sequence_), keys = find_keys(sequence_);
    const int units_a_head = unsigned(units) / division_.kv_heads, kv_head = unsigned(unit) / units_a_head;
    const int turn = unit - kv_head * units_a_head, place = turn % 2 ? turn / 2 : units_a_head - 1 - turn / 2;
    const int first_row = (place * division_.team.value + own_member()) * TILE_ROWS;
    const auto query_of = [&](int row) { return divide(partners_first_row(first_row) + row, division_.rows_a_query).whole; };
    const ScorePolicy policy(problem_.rules, sequence_, 0, queries.length, keys.length);
    const KeyRange seen = policy.keys_seen_by(query_of(0), query_of(PARTNERS * TILE_ROWS - 1));
    return {sequence_, kv_head, first_row, queries.start, queries.length, keys.start, keys.length, seen,
            seen.begin / BLOCK_KEYS * BLOCK_KEYS, round_up(seen.end, BLOCK_KEYS), -1, !queries.valid || !keys.valid};
  }

  // To the share from `from` to `to` of the `blocks` that the line gives it.
  __forceinline__ void narrow(Piece& piece, int from, int to, int blocks) const {
    const int first = piece.first_key, real = (piece.end_key - first) / BLOCK_KEYS;
    const float ratio = __fdividef(real, blocks);
    const auto key_at = [&](int block) { return first + BLOCK_KEYS * (block == blocks ? real : min(__float2int_rn(block * ratio), real)); };
    piece.first_key = key_at(from), piece.end_key = key_at(to);
    piece.first_record_row = (2 * own_team() + !from) * records_.rows + own_member() * TILE_ROWS;
  }

  const AttnProblem& problem_;
  const Division& division_;
  const Records& records_;
  const bool is_writer_;
  int stretch_;
  int at_;  // on the line, as are the next two
  int end_;
  int start_ = 0;  // of this sequence
  int sequence_ = 0;
};

}  // namespace ok
