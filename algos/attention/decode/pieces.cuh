// Divides a batch among teams of blocks, on the device, from the lengths alone.
//
// The sequences' tiles are laid end to end, and each team takes an equal share of that line. The part of a sequence
// that one team computes in one go is a piece. Every warp works this out for itself, which needs no barrier.
// Constants: MIN_PIECE_TILES, MIN_FIXED_TILES, MAX_FIXED_PIECES.
#pragma once
#include "token_tiles.cuh"

namespace ok {

struct Division {
  int teams;
  int fixed_pieces;  // if not 0, a sequence's own length decides its pieces, of which it has at most this many
  bool records_by_team;  // with fixed pieces: each team has two runs of records, instead of each sequence one
  bool pads_every_sequence;
};

struct Piece {
  int sequence;
  int length;  // from length_after
  int first_tile;
  int end_tile;
  int index;         // among the sequence's pieces
  int count;
  int first_record;  // where the sequence's first piece leaves its partial result
  int first_team;    // of the sequence, or -1 if this team has all its pieces
};

__forceinline__ int count_tiles(const CacheWindow& window, int length) {
  return tiles_of(find_seen(window, length)).count();
}

// A sequence's room on the line: its tiles, then padding. Starting a piece costs about MIN_PIECE_TILES, even if idle.
__forceinline__ int cost_of(const Division& division, int tiles) {
  return division.pads_every_sequence ? tiles + MIN_PIECE_TILES : max(tiles, MIN_PIECE_TILES);
}

// The sum of the sequences' costs, and the largest.
struct Line {
  int total;
  int longest;

  __forceinline__ bool operator!=(const Line& other) const { return total != other.total || longest != other.longest; }
};

__forceinline__ Line measure_line(const CacheWindow& window, const Division& division) {
  int total = 0, longest = 0;
#pragma unroll 4
  for (int sequence = threadIdx.x % 32; sequence < window.cache.batch; sequence += 32) {
    const int cost = cost_of(division, count_tiles(window, length_after(window.cache, sequence, window.appended)));
    total += cost;
    longest = max(longest, cost);
  }
  return {__reduce_add_sync(WHOLE_WARP, total), __reduce_max_sync(WHOLE_WARP, longest)};
}

__forceinline__ int find_share(const Line& line, int teams) {
  const auto [total, longest] = line;
  // One block merges a sequence's pieces, so more than about the square root of its tiles would cost more than they save.
  const int share = max(max(ceil_div(total, teams), MIN_PIECE_TILES), 1 << (31 - __clz(longest)) / 2);
  // For equal lengths, a slightly larger share puts the teams' edges on the sequences' edges.
  const int aligned = share < longest ? ceil_div(longest, longest / share) : round_up(share, longest);
  return aligned - share <= share / 16 ? aligned : share;
}

// Calls work(piece) for the team's pieces of one sequence, which starts at `start` on the line.
// False if the work asked to stop.
template <class Work>
__forceinline__ bool cut_sequence(const Division& division, int team, int share, int sequence, int length, int tiles,
                                  int start, Work work) {
  const int first_team = start / share, extent = max(tiles, 1);
  // Piece i has the tiles from origin + i * size on.
  int size = share, origin = first_team * share - start;
  if (division.fixed_pieces) {
    size = ceil_div(extent, min(ceil_div(extent, MIN_FIXED_TILES), MAX_FIXED_PIECES));
    origin = 0;
  }
  const int count = ceil_div(extent - origin, size), ahead = team * share - start - origin;
  const bool is_shared = start + origin + (count - 1) * size >= (first_team + 1) * share;
  // A team finishes its own sequences one at a time, and starts at most one that it shares.
  const int run = division.records_by_team ? 2 * first_team + is_shared : sequence;
  // Teams and sequences both only advance along the line, so their sum is different for each piece.
  const int first_record = division.fixed_pieces ? run * division.fixed_pieces : sequence + first_team;
#pragma unroll 1
  for (int index = ceil_div(max(ahead, 0), size); index < count && index * size < ahead + share; ++index) {
    const int first_tile = origin + index * size;
    const Piece piece{sequence, length, max(first_tile, 0), min(first_tile + size, tiles),
                      index,    count,  first_record,       is_shared ? first_team : -1};
    if (!work(piece)) return false;
  }
  return true;
}

// Calls work(piece) for each of the team's pieces, as long as it returns true.
template <class Work>
__forceinline__ void for_each_piece(const CacheWindow& window, const Division& division, int team, int share, Work work) {
  const int low = team * share, high = low + share;
#pragma unroll 1
  for (int first = 0, before = 0; first < window.cache.batch && before < high; first += 32) {
    const int sequence = first + threadIdx.x % 32;
    const bool exists = sequence < window.cache.batch;
    const int length = exists ? length_after(window.cache, sequence, window.appended) : IDLE;
    const int cost = exists ? cost_of(division, count_tiles(window, length)) : 0, start = before + running_sum(cost) - cost;
    before = __shfl_sync(WHOLE_WARP, start + cost, 31);
#pragma unroll 1
    for (unsigned ours = __ballot_sync(WHOLE_WARP, exists && start < high && start + cost > low); ours; ours &= ours - 1) {
      const int lane = __ffs(ours) - 1, its_length = __shfl_sync(WHOLE_WARP, length, lane);
      const int its_tiles = count_tiles(window, its_length), its_start = __shfl_sync(WHOLE_WARP, start, lane);
      if (!cut_sequence(division, team, share, first + lane, its_length, its_tiles, its_start, work)) return;
    }
  }
}

}  // namespace ok
