// Divides a batch among teams of blocks, on the device, from the lengths alone. The part of a sequence that one team
// computes in one go is a piece. Every warp works this out for itself, which needs no barrier.
//
// There are two ways. Dealt, every sequence has equally many teams, or every team equally many sequences. That takes
// the fewest pieces, and serves unless the longest sequence would hold up the rest. Then the sequences' tiles are laid
// end to end, and each team takes an equal share of that line.
// Constants: PIECES_AT_ONCE, MIN_PIECE_TILES, MIN_FIXED_TILES, MAX_FIXED_PIECES.
#pragma once
#include "token_tiles.cuh"

namespace ok {

struct Division {
  int teams_a_sequence;  // if the batch is dealt; at least 1
  int rounds;            // and the most sequences that a team then has
  int padding;           // of each sequence on the line
  int fixed_pieces;      // if not 0, a sequence's own length decides its pieces, of which it has at most this many
  bool records_by_team;  // with fixed pieces: each team has two runs of records, instead of each sequence one
};

struct Piece {
  int sequence;
  int length;  // from length_after
  int first_tile;
  int end_tile;
  int index;  // among the sequence's pieces
  int count;
  int first_record;  // where the sequence's first piece leaves its partial result
  int first_team;    // of the sequence, or -1 if this team has all its pieces
};

// Exact below 2^20, and a tenth of the instructions of an integer division.
__forceinline__ int small_quotient(int dividend, int divisor) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(divisor)));
  return (dividend + 0.5f) * inverse;
}

// The pieces of the calling block's team, in order. A whole warp makes and steps it.
class Pieces {
 public:
  __forceinline__ Pieces(const CacheWindow& window, const Division& division) : window_(window), division_(division) {
    int total = 0, longest = 0, first = 0;
#pragma unroll 1
    do {
      int lengths[LENGTHS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < LENGTHS_AT_ONCE; ++i) lengths[i] = read_length(first + 32 * i);
#pragma unroll
      for (int i = 0; i < LENGTHS_AT_ONCE; ++i) {
        const int cost = cost_of(first + 32 * i, lengths[i]);
        total += cost, longest = max(longest, cost);
      }
    } while ((first += 32 * LENGTHS_AT_ONCE) < batch());
    total = __reduce_add_sync(WHOLE_WARP, total), longest = __reduce_max_sync(WHOLE_WARP, longest);

    // A lone SM reads faster than its share of DRAM, so waiting a little for the longest costs less than cutting it.
    const float if_dealt = float(longest) * division.rounds * teams(), allowed = 1.125f * total + SLACK_TILES * teams();
    if (__builtin_expect(!division.fixed_pieces && if_dealt <= allowed * division.teams_a_sequence, 1)) {
      next_ = small_quotient(team(), division.teams_a_sequence);
    } else {
      const int worth_merging = unsigned(longest) / most_pieces(longest);
      share_ = max(max(unsigned(total - 1) / teams() + 1, MIN_PIECE_TILES), worth_merging);
    }
  }

  // False once there are no more.
  __forceinline__ bool next(Piece& piece) {
    while (piece_.index >= end_index_) {
      const int sequence = __builtin_expect(share_, 0) ? next_on_line() : next_dealt();
      if (sequence >= batch()) return false;
      piece_.sequence = sequence, piece_.length = length_after(window_.cache, sequence, window_.appended);
      tiles_ = count_tiles(piece_.length);
      __builtin_expect(share_, 0) ? cut_at_shares() : cut_evenly();
    }
    piece = piece_;
    const int first_tile = origin_ + piece.index * size_;
    piece.first_tile = max(first_tile, 0), piece.end_tile = min(first_tile + size_, tiles_);
    ++piece_.index;
    return true;
  }

 private:
  static constexpr int LENGTHS_AT_ONCE = 4, SLACK_TILES = 4 * MIN_PIECE_TILES;

  static __forceinline__ int team() { return blockIdx.z; }
  static __forceinline__ int teams() { return gridDim.z; }
  __forceinline__ int batch() const { return window_.cache.batch; }

  __forceinline__ int count_tiles(int length) const {
    return unsigned(find_seen(window_, length).count() + TILE_TOKENS - 1) / TILE_TOKENS;
  }

  // These two give each lane one of the 32 sequences from `first` on.
  __forceinline__ int read_length(int first) const {
    return length_before(window_.cache, min(first + int(threadIdx.x % 32), batch() - 1));
  }

  // A sequence's room on the line: its tiles, then padding. Starting a piece costs about MIN_PIECE_TILES, even if idle.
  __forceinline__ int cost_of(int first, int length) const {
    const int tiles = count_tiles(grown(window_.cache, length, window_.appended));
    return (first + int(threadIdx.x % 32) < batch()) * max(tiles + division_.padding, MIN_PIECE_TILES);
  }

  // A block's round of tiles takes about as long as its round of merging, and starting to merge as long as three.
  static __forceinline__ int most_pieces(int tiles) {
    const int rounds = tiles / CREWS;
    if (tiles <= 3 * CREWS) return 1;
    return rounds > 8 * PIECES_AT_ONCE ? rounds : min(rounds, (1 + (rounds > 3 * PIECES_AT_ONCE)) * PIECES_AT_ONCE);
  }

  __forceinline__ int next_dealt() { return (next_ += teams()) - teams(); }

  __forceinline__ void cut_evenly() {
    const int teams = division_.teams_a_sequence, count = min(teams, most_pieces(tiles_));
    piece_.count = count, piece_.first_team = piece_.first_record = piece_.sequence * teams;
    piece_.index = teams > 1 ? team() - piece_.first_team : 0, end_index_ = min(piece_.index + 1, count);
    // Rounding may make the size a little large, and never too small.
    origin_ = 0, size_ = small_quotient(tiles_ + (tiles_ >> 18) + count - 1, count);
  }

  // It measures 32 sequences at a time, and then goes through those that reach into the team's share.
  __forceinline__ int next_on_line() {
    const int low = team() * share_, high = low + share_;
#pragma unroll 1
    for (; !in_share_; next_ += 32) {
      if (next_ >= batch() || measured_ >= high) return batch();
      const int cost = cost_of(next_, read_length(next_));
      starts_ = measured_ + running_sum(cost) - cost;
      measured_ = __shfl_sync(WHOLE_WARP, starts_ + cost, 31);
      in_share_ = __ballot_sync(WHOLE_WARP, cost && starts_ < high && starts_ + cost > low);
    }
    const int lane = __ffs(in_share_) - 1;
    in_share_ &= in_share_ - 1;
    return next_ - 32 + lane;
  }

  // The team takes the pieces that start in its share.
  __forceinline__ void cut_at_shares() {
    const int start = __shfl_sync(WHOLE_WARP, starts_, piece_.sequence % 32), extent = max(tiles_, 1);
    const int first_team = unsigned(start) / unsigned(share_);
    if (division_.fixed_pieces) return cut_by_length(start, first_team, extent);
    size_ = share_, origin_ = first_team * share_ - start;
    piece_.count = unsigned(extent - origin_ - 1) / unsigned(share_) + 1;
    piece_.index = team() - first_team, end_index_ = min(piece_.index + 1, piece_.count);
    // Teams and sequences both only advance along the line, so their sum is different for each piece.
    piece_.first_team = first_team, piece_.first_record = piece_.sequence + first_team;
  }

  __forceinline__ void cut_by_length(int start, int first_team, int extent) {
    size_ = ceil_div(extent, min(ceil_div(extent, MIN_FIXED_TILES), MAX_FIXED_PIECES)), origin_ = 0;
    const int count = ceil_div(extent, size_), ahead = team() * share_ - start;
    const bool is_shared = start + (count - 1) * size_ >= (first_team + 1) * share_;
    piece_.count = count, piece_.index = ceil_div(max(ahead, 0), size_);
    end_index_ = min(ceil_div(ahead + share_, size_), count);
    // A team finishes its own sequences one at a time, and starts at most one that it shares.
    const int run = division_.records_by_team ? 2 * first_team + is_shared : piece_.sequence;
    piece_.first_team = is_shared ? first_team : -1, piece_.first_record = run * division_.fixed_pieces;
  }

  const CacheWindow& window_;
  const Division& division_;
  int share_ = 0;  // of the line, or 0 if the batch is dealt
  int next_ = 0;   // the first sequence that it has not looked at
  // On the line: where the measured sequences end, where each of the last 32 starts, and those still to be cut.
  int measured_ = 0, starts_ = 0;
  unsigned in_share_ = 0;
  // The present sequence: its piece i has the tiles from origin + i * size on, and the team's end before `end_index`.
  Piece piece_ = {};
  int tiles_ = 0, origin_ = 0, size_ = 0, end_index_ = 0;
};

}  // namespace ok
