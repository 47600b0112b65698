// One decoding step in one launch, for sm_80 and later: bias, rotation, append, attention and the merge of splits.
//
// A team of blocks takes a share of the batch's tokens (pieces.cuh), and each of its blocks BLOCK_HEADS of the KV heads
// and up to BLOCK_ROWS rows of each. Within a block, crews of one warp a head take the tiles in turn, each through its
// own ring of STAGES buffers.
// Constants: WARPS, STAGES, BLOCK_HEADS, SHARED_BYTES.
#include <oprkit/early_start.cuh>
#include "../shared/new_tokens.cuh"
#include "pieces.cuh"
#include "warp_attention.cuh"

using namespace ok;

constexpr int THREADS = 32 * WARPS;
constexpr int CREWS = WARPS / BLOCK_HEADS;

struct Params {
  CacheWindow window;
  NewTokens fresh;
  ScoreScaling scaling;
  Division division;
  TensorRef sinks;
  TensorRef out;
  TensorRef lse;  // null if unwanted
  void* records;  // Record [piece, KV head, row]
  StreamState state;
};

struct Shared {
  union {
    Stage ring[STAGES];
    Record records[BLOCK_HEADS][BLOCK_ROWS];
  } crews[CREWS];
  QueryTile q[BLOCK_HEADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

class Block {
 public:
  __forceinline__ Block(Shared& shared, const Params& p) : shared_(shared), p_(p), window_(p.window) {
    const int first_row = blockIdx.y * BLOCK_ROWS;
    rows_ = {first_row, min(rows_a_head() - first_row, BLOCK_ROWS)};
  }

  // The tiles that `attend` loads first, into L2. The reads of lengths, pages and queries queue behind them, so a small
  // share gets only a few.
  __forceinline__ void prefetch(const Piece& piece, int share) const {
    TileLoader loader(window_, kv_head(0));
    const SeenTokens seen = find_seen(window_, piece.length);
    const int first_tile = piece.first_tile + threadIdx.x / 32 / BLOCK_HEADS;
    const int end_tile = min(piece.end_tile, piece.first_tile + max(share / 8, ceil_div(CREWS, 2)));
    TileLoader::Place places[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; ++i) places[i] = loader.find(piece.sequence, seen, first_tile + i * CREWS, end_tile);
#pragma unroll
    for (const auto& place : places) loader.prefetch(place);
    // In a graph each launch has counters of its own, which are as cold as its tokens.
    if (threadIdx.x == 0 && gridDim.z > 1) prefetch_line(reinterpret_cast<unsigned long long>(counter_of(blockIdx.z)));
  }

  __forceinline__ void compute(const Piece& piece) {
    attend(piece);
    __syncthreads();
    merge_warps(piece);
    if (piece.count > 1 && is_last_of(piece)) merge_pieces(piece);
    __syncthreads();
  }

 private:
  __forceinline__ int rows_a_head() const { return window_.queries * window_.group_size; }
  static __forceinline__ int kv_head(int own_head) { return blockIdx.x * BLOCK_HEADS + own_head; }

  __forceinline__ void attend(const Piece& piece) {
    const int crew = __shfl_sync(WHOLE_WARP, threadIdx.x / 32 / BLOCK_HEADS, 0), own_head = place_in_crew();
    const int first_tile = piece.first_tile + crew;
    const SeenTokens seen = find_seen(window_, piece.length);
    TileLoader loader(window_, kv_head(0));
    Stage* const ring = shared_.crews[crew].ring;
    const auto find = [&](int tile) { return loader.find(piece.sequence, seen, tile, piece.end_tile); };
    const auto start_load = [&](int stage, int tile, const TileLoader::Place& place) {
      if (tile < piece.end_tile) loader.start_load(ring[stage], place);
      end_copy_group();
    };

    TileLoader::Place places[STAGES];
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) places[stage] = find(first_tile + stage * CREWS);
    if (piece.first_tile < piece.end_tile) take_new_tokens(piece, seen);
    // The first loads wait for the other warps only if they read what those append.
    const int loaded_tokens = min(piece.first_tile + STAGES * CREWS, piece.end_tile) * TILE_TOKENS;
    const bool loads_new_tokens = window_.appended && loaded_tokens > seen.count() - window_.appended;
    if (loads_new_tokens) __syncthreads();
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) start_load(stage, first_tile + stage * CREWS, places[stage]);
    if (!loads_new_tokens) __syncthreads();

    WarpAttention attention(window_, shared_.q[own_head], piece.sequence, piece.length, kv_head(own_head), rows_);
#pragma unroll 1
    for (int tile = first_tile, stage = 0; tile - crew < piece.end_tile; tile += CREWS) {
      const int later_tile = tile + STAGES * CREWS;
      const TileLoader::Place later = find(later_tile);
      wait_for_copy_groups<STAGES - 1>();
      sync_crew();
      if (tile < piece.end_tile) attention.absorb(ring[stage], window_, p_.scaling, seen, tiles_of(seen)[tile]);
      sync_crew();
      start_load(stage, later_tile, later);
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if (piece.length == MISFIT) report(p_.state, BAD_CACHE_LENGTH, piece.sequence);
    const bool spoils = loader.reports_faults(piece.sequence, p_.state) || piece.length == MISFIT;
    attention.write(shared_.crews[crew].records[own_head], rows_.count, spoils);
  }

  // Puts the block's queries in shared memory, and appends the new tokens that lie in its piece, to be read back like
  // any others. Blocks that differ only in their rows write the same bytes.
  __forceinline__ void take_new_tokens(const Piece& piece, const SeenTokens& seen) {
    constexpr int PARTS = KEY_PARTS + VALUE_PARTS;
    const int first_new = seen.count() - window_.appended;
    const int begin = max(piece.first_tile * TILE_TOKENS - first_new, 0);
    const int end = min(piece.end_tile * TILE_TOKENS - first_new, window_.appended);
    // Queries go to the first threads and the append to the last, so that different warps wait for them.
#pragma unroll 1
    for (int item = threadIdx.x; item < rows_.count * BLOCK_HEADS * KEY_PARTS; item += THREADS) {
      const int own_head = item / KEY_PARTS % BLOCK_HEADS, index = item / KEY_PARTS / BLOCK_HEADS;
      const Row row = find_row(window_, kv_head(own_head), rows_.first + index);
      const NewToken token{piece.sequence, row.query, rotary_position(piece.length, window_.queries, row.query)};
      bias_and_rotate<HEAD_SIZE>(p_.fresh.q, p_.fresh.rotary, token, row.head, item % KEY_PARTS, [&](int c, float x) {
        shared_.q[own_head].rows[index][c] = from_float<Elem>(x);
      });
    }
#pragma unroll 1
    for (int item = THREADS - 1 - threadIdx.x; item < max(end - begin, 0) * BLOCK_HEADS * PARTS; item += THREADS) {
      const int index = begin + item / PARTS / BLOCK_HEADS;
      const NewToken token{piece.sequence, index, piece.length - window_.appended + index};
      append_part(window_.cache, p_.fresh, piece.sequence, token, kv_head(item / PARTS % BLOCK_HEADS), item % PARTS,
                  p_.state);
    }
  }

  // Calls visit(own head, index among the block's rows, quad of channels).
  template <class Visit> __forceinline__ void for_each_quad(Visit visit) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < rows_.count * BLOCK_HEADS * QUADS; item += THREADS) {
      visit(item / QUADS % BLOCK_HEADS, item / QUADS / BLOCK_HEADS, item % QUADS);
    }
  }

  __forceinline__ Record* record_of(int record, int own_head, int index) const {
    const long long head = static_cast<long long>(record) * window_.cache.kv_heads + kv_head(own_head);
    return static_cast<Record*>(p_.records) + head * rows_a_head() + rows_.first + index;
  }

  __forceinline__ void merge_warps(const Piece& piece) const {
    for_each_quad([&](int own_head, int index, int quad) {
      const Partial merged = merge_partials<(CREWS < 8 ? CREWS : 8)>(CREWS, [&](int turn) {
        const Record& record = shared_.crews[turn].records[own_head][index];
        return Partial{record.context[quad], record.softmax};
      });
      if (piece.count == 1) return write_result(piece.sequence, own_head, index, quad, merged);
      Record* const record = record_of(piece.first_record + piece.index, own_head, index);
      record->context[quad] = merged.context;
      if (quad == 0) record->softmax = merged.softmax;
    });
  }

  __forceinline__ int* counter_of(int team) const {
    return p_.state.counters + (team * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }

  // At most one sequence starts in a team and ends in another, so the team's counter serves it.
  __forceinline__ bool is_last_of(const Piece& piece) const {
    if (piece.first_team < 0) return __syncthreads_or(piece.index == piece.count - 1);
    return arrives_last(counter_of(piece.first_team), piece.count);
  }

  __forceinline__ void merge_pieces(const Piece& piece) const {
    for_each_quad([&](int own_head, int index, int quad) {
      const Record* const first = record_of(piece.first_record, own_head, index);
      const long long apart = window_.cache.kv_heads * rows_a_head();
      const Partial merged = merge_partials<(WARPS > 8 ? 8 : 16)>(piece.count, [&](int turn) {
        return Partial{__ldcg(&first[turn * apart].context[quad]), __ldcg(&first[turn * apart].softmax)};
      });
      write_result(piece.sequence, own_head, index, quad, merged);
    });
  }

  __forceinline__ void write_result(int sequence, int own_head, int index, int quad, const Partial& whole) const {
    const Row row = find_row(window_, kv_head(own_head), rows_.first + index);
    const Normalizer result = normalize(whole.softmax.x, whole.softmax.y, sink_logit(p_.sinks, row.head));
    const float factor = result.factor * window_.cache.v.scale;
    const float context[4] = {whole.context.x, whole.context.y, whole.context.z, whole.context.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *element<Elem>(p_.out, sequence, row.query, row.head, 4 * quad + i) = from_float<Elem>(context[i] * factor);
    }
    if (p_.lse.data && quad == 0) *element<float>(p_.lse, sequence, row.head, row.query) = result.lse;
  }

  Shared& shared_;
  const Params& p_;
  const CacheWindow& window_;
  RowRange rows_;
};

// The grid is [runs of KV heads, runs of rows, teams].
extern "C" __global__ void __launch_bounds__(THREADS, 1) decode_split_kv(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Block block(shared_memory[0], p);
  Line guess{};
  int share = 0;
#if __CUDA_ARCH__ >= 900
  // The lengths and pages may still be changing. A wrong guess only fetches other tokens into L2, and is no fault.
  guess = measure_line(p.window, p.division);
  share = find_share(guess, p.division.teams);
  for_each_piece(p.window, p.division, blockIdx.z, share, [&](const Piece& piece) {
    block.prefetch(piece, share);
    return false;
  });
  wait_for_previous_kernel();
  forget_early_reads();
#endif
  // The share's divisions are slow enough to show in a short step.
  const Line line = measure_line(p.window, p.division);
  if (line != guess) share = find_share(line, p.division.teams);
  for_each_piece(p.window, p.division, blockIdx.z, share, [&](const Piece& piece) {
    block.compute(piece);
    return true;
  });
}
