// How the latent kernels share out their work, from lengths that only the device knows.
//
// A sequence's rows are its queries' heads of one KV head, query by query. A team of blocks takes a run of tiles of
// those, a unit, and reads the same keys at the same time, so that L2 serves all but the first. The units' blocks of
// keys lie on one line, and each team gets an equal stretch of it. A unit that spans stretches is cut into pieces, each
// of which leaves a record for latent_merge.cuh.
// Constants: TILE_ROWS, BLOCK_KEYS, HAS_KEY_SLOTS, and PARTNERS: so many of a team's blocks must meet the very same
// keys.
#pragma once
#include "../shared/packing.cuh"
#include "block_counters.cuh"
#include "problem.cuh"
#include "slot_users.cuh"

namespace ok {

// In blocks of keys: starting a unit, cutting one of many rows, and the shortest stretch.
constexpr int START_COST = 2, CUT_COST = 6, SHORTEST_STRETCH = 2;

struct Division {
  Divisor rows_a_query;  // its heads, and with `key_slots` the rest of their unit
  Divisor team;
  Divisor teams;
  Divisor kv_heads;
  SlotUsers users;
};

// The unit that a team starts and does not finish. If there is none, it has no pieces.
struct alignas(32) CutUnit {
  int pieces;
  int team;
  int batch;
  int kv_head;
  int first_row;
  int query_start;
  int rows;
};

// A team has two records: that of its first piece, and that of its last. All is null if no unit may be cut.
struct Records {
  CutUnit* cuts;      // in any order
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
__forceinline__ void write_statistics(const AttnProblem& problem, const TensorRef& max_logits, int batch, int head,
                                      int token, const float2& softmax, float lse) {
  if (problem.lse.data) *element<float>(problem.lse, batch, head, token) = lse;
  if (HAS_KEY_SLOTS && max_logits.data) {
    *element<float>(max_logits, batch, head, token) = softmax.y > 0.f ? softmax.x : lse;
  }
}

// In shared memory.
struct Cuts {
  bool may_exist;  // in any team
  CutUnit own;
  MergeShare share;

  // By the block's leader, after its last pick, if cuts may exist. It tells whether the block may wait for the others.
  __forceinline__ bool announce(const Division& division, const Records& records, BlockCounters& counters) const {
    if (own.pieces && blockIdx.x == own.team * division.team.value) records.cuts[counters.count_split_tile()] = own;
    return counters.have_all_started();
  }

  // Its last act. Blocks that saw different lengths would still leave the counters clear.
  __forceinline__ void leave(const Records& records, BlockCounters& counters) const {
    if (!records.cuts) return;
    if (!may_exist) counters.meet(false);
    counters.leave();
  }
};

// By whole warps. One thread of the block `is_leader`.
class PiecePicker {
 public:
  __forceinline__ PiecePicker(const AttnProblem& problem, const Division& division, const Records& records, Cuts& cuts,
                              BlockCounters& counters, bool is_leader)
      : problem_(problem), division_(division), records_(records), cuts_(cuts), is_leader_(is_leader) {
    int total = 0, units = 0, largest = 1;
#pragma unroll 1
    for (int first = (problem.queries.batch - 1) / 32 * 32; first >= 0; first -= 32) {
      own_ = measure(first + threadIdx.x % 32);
      total += own_.length(), units += own_.units, largest = max(largest, own_.units ? own_.cost : 0);
    }
    total = __reduce_add_sync(WHOLE_WARP, total), units = __reduce_add_sync(WHOLE_WARP, units);
    largest = __reduce_max_sync(WHOLE_WARP, largest), own_end_ = running_sum(own_.length());
    // Equal units are not cut for a small gain.
    const int even = max(divide(total + division.teams.value - 1, division.teams).whole, SHORTEST_STRETCH);
    const int uncut = even <= largest ? largest : (unsigned(even - 1) / largest + 1) * largest;
    stretch_ = uncut <= even + min(CUT_COST, 1 + records.rows / 8) + even / 32 ? uncut : even;
    at_ = min(own_team() * stretch_, total), end_ = min(at_ + stretch_, total);
    if (!is_leader) return;
    cuts.own.pieces = 0;
    cuts.may_exist = records.cuts && !(stretch_ == uncut && total == 1ll * units * largest);
    if (records.cuts) counters.start();
  }

  __forceinline__ Piece next() {
#pragma unroll 1
    while (at_ < end_) {
      const int lane = __popc(__ballot_sync(WHOLE_WARP, own_end_ <= at_));
      if (lane == 32) {
        window_ += 32;
        if (window_ >= problem_.queries.batch) break;  // the lengths have changed under it
        own_ = measure(window_ + threadIdx.x % 32);
        own_end_ = __shfl_sync(WHOLE_WARP, own_end_, 31) + running_sum(own_.length());
        continue;
      }
      const Work work = own_.of_lane(lane);
      const int start = __shfl_sync(WHOLE_WARP, own_end_, lane) - work.length(), blocks = work.cost - START_COST;
      const int unit = work.units == 1 ? 0 : unsigned(at_ - start) / work.cost;
      const int first = start + unit * work.cost + START_COST, from = max(at_ - first, 0);
      at_ = first + blocks;
      if (first >= end_ || (from && !records_.cuts)) continue;
      const int to = records_.cuts ? min(end_ - first, blocks) : blocks;
      Piece piece = make_piece(window_ + lane, work, unit);
      if (!from && to < blocks && is_leader_) {
        const int pieces = unsigned(at_ - 1) / stretch_ + 1 - own_team(),
                  rows = min(count_rows(piece.queries) - piece.first_row, records_.rows);
        cuts_.own = {pieces, own_team(), piece.batch, piece.kv_head, piece.first_row, piece.query_start, rows};
      }
      if (partners_first_row(piece.first_row) >= count_rows(piece.queries)) continue;
      if (from || to < blocks) narrow(piece, from, to, blocks);
      return piece;
    }
    return {-1};
  }

 private:
  // Of a sequence. Its units count as equal. Where they are not, `make_piece` pairs long ones with short ones.
  struct Work {
    int query_start, queries, key_start, keys, is_spoiled;
    int units;
    int cost;

    __forceinline__ int length() const { return units * cost; }

    __forceinline__ Work of_lane(int lane) const {
      const auto its = [lane](int own) { return __shfl_sync(WHOLE_WARP, own, lane); };
      return {its(query_start), its(queries), its(key_start), its(keys), its(is_spoiled), its(units), its(cost)};
    }
  };

  __forceinline__ int own_team() const { return divide(blockIdx.x, division_.team).whole; }
  __forceinline__ int own_member() const { return divide(blockIdx.x, division_.team).rest; }
  __forceinline__ int count_rows(int queries) const {
    return rows_to_write(problem_.queries, queries) * division_.rows_a_query.value;
  }

  static __forceinline__ int partners_first_row(int first_row) { return first_row - blockIdx.x % PARTNERS * TILE_ROWS; }

  __forceinline__ Sequence find_keys(int sequence) const {
    if (HAS_KEY_SLOTS && !has_slots(division_.users, sequence)) return {0, 0, is_valid_user(division_.users, sequence)};
    return find_sequence(problem_.keys, sequence);
  }

  __forceinline__ Work measure(int sequence) const {
    if (sequence >= problem_.queries.batch) return {};
    const Sequence queries = find_sequence(problem_.queries, sequence), keys = find_keys(sequence);
    const int middle = queries.length / 2;
    const KeyRange seen =
        ScorePolicy(problem_.rules, sequence, 0, queries.length, keys.length).keys_seen_by(middle, middle);
    const int units_a_head =
        divide(ceil_div(count_rows(queries.length), TILE_ROWS) + division_.team.value - 1, division_.team).whole;
    return {queries.start,
            queries.length,
            keys.start,
            keys.length,
            !queries.valid || !keys.valid,
            units_a_head * division_.kv_heads.value,
            START_COST + max(ceil_div(seen.end - seen.begin, BLOCK_KEYS), 1)};
  }

  __forceinline__ Piece make_piece(int sequence, const Work& work, int unit) const {
    const int units_a_head = divide(work.units, division_.kv_heads).whole,
              kv_head = unit < units_a_head ? 0 : unsigned(unit) / units_a_head;
    const int turn = unit - kv_head * units_a_head, place = turn % 2 ? turn / 2 : units_a_head - 1 - turn / 2;
    const int first_row = (place * division_.team.value + own_member()) * TILE_ROWS;
    const auto query_of = [&](int row) {
      return divide(partners_first_row(first_row) + row, division_.rows_a_query).whole;
    };
    const ScorePolicy policy(problem_.rules, sequence, 0, work.queries, work.keys);
    const KeyRange seen = policy.keys_seen_by(query_of(0), query_of(PARTNERS * TILE_ROWS - 1));
    return {sequence,
            kv_head,
            first_row,
            work.query_start,
            work.queries,
            work.key_start,
            work.keys,
            seen,
            seen.begin / BLOCK_KEYS * BLOCK_KEYS,
            round_up(seen.end, BLOCK_KEYS),
            -1,
            work.is_spoiled};
  }

  // To the share from `from` to `to` of the `blocks` that the line gives it.
  __forceinline__ void narrow(Piece& piece, int from, int to, int blocks) const {
    const int first = piece.first_key, real = (piece.end_key - first) / BLOCK_KEYS;
    const float ratio = __fdividef(real, blocks);
    const auto key_at = [&](int block) {
      return first + BLOCK_KEYS * (block == blocks ? real : min(__float2int_rn(block * ratio), real));
    };
    piece.first_key = key_at(from), piece.end_key = key_at(to);
    piece.first_record_row = (2 * own_team() + !from) * records_.rows + own_member() * TILE_ROWS;
  }

  const AttnProblem& problem_;
  const Division& division_;
  const Records& records_;
  Cuts& cuts_;
  const bool is_leader_;
  int stretch_;
  int at_;  // on the line, as are the next two
  int end_;
  int own_end_;
  Work own_{};  // each lane has one of the 32 sequences from `window_` on
  int window_ = 0;
};

}  // namespace ok
