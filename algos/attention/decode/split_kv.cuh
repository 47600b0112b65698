// One decoding step in one launch, for sm_80 and later: bias, rotation, append, attention and the merge of splits.
//
// A team of blocks takes pieces of the batch (pieces.cuh), and each of its blocks some of their rows (step.cuh). Within
// a block, crews of one warp a head take the tiles in turn, each through its own ring of STAGES buffers. A short step
// is bound by the latency of its instructions, so the way to the first load and from the last is kept short.
// Constants: STAGES, SHARED_BYTES, BLOCKS_AN_SM.
#include <oprkit/early_start.cuh>
#include "merging.cuh"
#include "queries.cuh"

using namespace ok;

struct Shared {
  union {
    Stage ring[STAGES];
    Record records[BLOCK_HEADS][BLOCK_ROWS];
  } crews[CREWS];
  QueryTiles q;
  PreviousKernel previous_kernel;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A warp's part in its block's work on one piece.
class PieceWork {
 public:
  // It starts to read the page table.
  __forceinline__ PieceWork(Shared& shared, const Step& step, const Piece& piece)
      : shared_(shared),
        step_(step),
        piece_(piece),
        seen_(find_seen(step.window, piece.length)),
        loader_(step.window, step.page_size, BlockRows::kv_head(0)),
        crew_(uniform(threadIdx.x / 32 / BLOCK_HEADS)),
        head_scales_(step.scales, own_kv_head()) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) first_places_[stage] = find(first_tile() + stage * CREWS);
    __syncwarp();
  }

  // The queries and the first tiles, into L2. More would hold up the reads of lengths and pages, which queue behind
  // them.
  __forceinline__ void prefetch() const {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      if ((crew_ + stage * CREWS) * sizeof(Stage) < PREFETCHED_BYTES) loader_.prefetch(first_places_[stage]);
    }
    prefetch_queries(step_, piece_.sequence);
    __syncwarp();
  }

  __forceinline__ void compute() {
    fill_ring();
    attend();
    __syncthreads();
    Merger(step_, piece_).merge([&](int crew) { return shared_.crews[crew].records; });
    __syncthreads();
  }

 private:
  static constexpr int PREFETCHED_BYTES = 48 << 10;

  static __forceinline__ int own_kv_head() { return BlockRows::kv_head(place_in_crew()); }
  __forceinline__ Stage* ring() const { return shared_.crews[crew_].ring; }
  __forceinline__ int first_tile() const { return piece_.first_tile + crew_; }
  __forceinline__ TokenPlaces find(int tile) const {
    return loader_.find(piece_.sequence, seen_, tile, piece_.end_tile);
  }

  __forceinline__ void start_load(int stage, int tile, const TokenPlaces& places) {
    if (tile < piece_.end_tile) faults_ |= loader_.start_load(ring()[stage], places, step_.scales, own_kv_head());
    end_copy_group();
  }

  // It returns once the queries are there.
  __forceinline__ void fill_ring() {
    if (piece_.first_tile < piece_.end_tile) take_new_tokens(shared_.q, step_, piece_);
    end_copy_group();
    // The first loads wait for the other warps only if they read what those append.
    const int appended = COPIES_QUERIES ? 0 : step_.window.appended;
    const int loaded_tokens = min(piece_.first_tile + STAGES * CREWS, piece_.end_tile) * TILE_TOKENS;
    if (appended && loaded_tokens > seen_.count() - appended) __syncthreads();
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) start_load(stage, first_tile() + stage * CREWS, first_places_[stage]);
    wait_for_copy_groups<STAGES>();
    __syncthreads();
  }

  __forceinline__ void attend() {
    const CacheWindow& window = step_.window;
    const RowRange rows = BlockRows{window}.range();
    const int own_head = place_in_crew();
    WarpAttention attention(window, shared_.q[own_head], piece_.sequence, piece_.length, BlockRows::kv_head(own_head),
                            rows);
    const ScoreScaling of_head{step_.scaling.scale * head_scales_.key, step_.scaling.softcap};
    const ScoreScaling& scaling = KEY_SCALES == BY_HEAD ? of_head : step_.scaling;
    // Crews that share barriers go round equally often.
    const int end_tile = piece_.end_tile + (BLOCK_HEADS > 1) * crew_;
#pragma unroll 1
    for (int tile = first_tile(), stage = 0; tile < end_tile; tile += CREWS) {
      const int later_tile = tile + STAGES * CREWS;
      const TokenPlaces later = find(later_tile);
      wait_for_copy_groups<STAGES - 1>();
      sync_crew();
      if (tile < piece_.end_tile) {
        if (ring()[stage].has_bad_scale() || !head_scales_.are_valid()) faults_ |= BAD_CACHE_SCALE;
        attention.absorb(ring()[stage], window, scaling, step_.draft, seen_, tiles_of(seen_)[tile]);
      }
      sync_crew();
      start_load(stage, later_tile, later);
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    const int faults = faults_ | (piece_.length == MISFIT ? BAD_CACHE_LENGTH : 0);
    const bool spoils = __any_sync(WHOLE_WARP, faults);
    if (spoils) report(step_.state, Fault(faults), piece_.sequence);
    const float value_scale = head_scales_.are_valid() ? head_scales_.value : 1.f;
    attention.write(shared_.crews[crew_].records[own_head], rows.count, spoils, value_scale);
  }

  Shared& shared_;
  const Step& step_;
  const Piece& piece_;
  const SeenTokens seen_;
  const TileLoader loader_;
  const int crew_;
  const HeadScales head_scales_;
  TokenPlaces first_places_[STAGES];
  int faults_ = 0;
};

// The grid is [runs of KV heads, runs of rows, teams].
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AN_SM) decode_split_kv(const __grid_constant__ Step step) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  // A warp that has to wait anyway guesses its first piece, from lengths and pages that may still be changing. A wrong
  // guess only fetches other tokens into L2, and is no fault.
#pragma unroll 1
  for (bool is_guess = shared.previous_kernel.lingers<THREADS>();; is_guess = false) {
    if (!is_guess) wait_for_previous_kernel(), forget_early_reads();
    Pieces pieces(step.window, step.division);
#pragma unroll 1
    for (Piece piece; pieces.next(piece);) {
      PieceWork work(shared, step, piece);
      if (is_guess) {
        work.prefetch();
        break;
      }
      work.compute();
    }
    if (!is_guess) return;
  }
}
