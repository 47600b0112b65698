// What the warps of a step's block have in common: the kernel's parameters, and shared memory. Constants: SHARED_BYTES.
#pragma once
#include "../shared/tile_scheduler.cuh"
#include "step_thin.cuh"
#include "step_tiles.cuh"

namespace ok {

static_assert(CONSUMERS == 2);
constexpr int CONSUMER_WARPS = 4 * CONSUMERS, WIDENING_WARPS = IS_QUANTIZED ? 4 : 0;
constexpr int THREADS = 32 * (4 + CONSUMER_WARPS + WIDENING_WARPS);
constexpr int QUEUED_TILES = 3;
// The computing warps have the first to themselves, and share the second with the picking one.
constexpr int EXCHANGE_BARRIER = 1 + CONSUMERS, MEETING_BARRIER = 2 + CONSUMERS;

struct Params {
  SequenceMap k;
  SequenceMap v;
  Step step;
  CacheScales scales;
  PageTable page_table;
  Divisor page_size;
  StepCosts costs;
  StreamState state;
};

// Quantised blocks land behind a barrier of their own. The ring is full once the widening warps have seen to them.
template <int SCALES> struct Landing {
  Barrier landed[STAGES];
  float scales[STAGES][SCALES == BY_TOKEN ? BLOCK_KEYS : 1];
};

struct Shared {
  KeyBuffer k[STAGES];
  ValueBuffer v[STAGES];
  union {
    SwizzledTile<TILE_ROWS, KEY_BYTES, SLAB_BYTES> q;
    ThinExchange exchange;
  };
  Ring<1> q_ring;  // every tile has its turn with that union
  Ring<STAGES> k_ring;
  Ring<STAGES> v_ring;
  Landing<KEY_SCALES> k_landing;
  Landing<VALUE_SCALES> v_landing;
  TileQueue<StepTile, QUEUED_TILES> tiles;
  WarpgroupWork work[QUEUED_TILES][CONSUMERS];
  Barrier checked[QUEUED_TILES];
  bool is_spoiled[QUEUED_TILES];
  Barrier nearly_loaded;
  Survey survey;
  StepPlan plan;
  WindowEntry window[32];
  bool merges;
  MergeShare merge_share;

  template <int N> __forceinline__ void scale_by_key(float (&scores)[N], int stage, int first) const {
    if (KEY_SCALES != BY_TOKEN) return;
#pragma unroll
    for (int e = 0; e < N; e += 4) {
      const float2 scales =
          reinterpret_cast<const float2&>(k_landing.scales[stage][first + own_first_column() + column_of(e)]);
      scores[e] *= scales.x, scores[e + 1] *= scales.y, scores[e + 2] *= scales.x, scores[e + 3] *= scales.y;
    }
    __syncwarp();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ void meet_in_block() { named_barrier_sync<32 * (CONSUMER_WARPS + 1)>(MEETING_BARRIER); }

template <int SCALES>
__forceinline__ float scale_of_head(const TensorRef& scales, const RowRun& rows, const StreamState& state) {
  return SCALES == BY_HEAD ? checked_scale(*element<float>(scales, 0, 0, rows.kv_head), rows.batch, state) : 1.f;
}

// Whether it runs on mma, which rounds otherwise than training does.
__forceinline__ bool is_thin(const StepTile& tile) { return !IS_INVARIANT && uniform(tile.count) <= THIN_ROWS; }

// Otherwise the computing warps read them for themselves.
__forceinline__ bool stages_queries(const StepTile& tile) { return is_half_float<QueryElem> && !is_thin(tile); }

}  // namespace ok
