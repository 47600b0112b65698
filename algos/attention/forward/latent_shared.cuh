// What the warpgroups of latent.cuh share: its parameters, and the stages in shared memory.
// Three blocks of 576 channels do not fit beside the rest of Q. So a block's first SCARCE_SLABS have a ring of only
// two, and are multiplied last and freed first.
// Constants: STAGES, STAGE_BYTES, SCARCE_SLABS, HELD_SLABS, SHARED_BYTES, BOX_KEYS (0 if keys load by rows).
#pragma once
#include "../shared/sequence_map.cuh"
#include "../shared/tile_scheduler.cuh"
#include "latent_blocks.cuh"
#include "latent_merge.cuh"

namespace ok {

constexpr int HALF_CHANNELS = VALUE_SLABS / 2 * SLAB_CHANNELS;
constexpr bool HAS_SCARCE = SCARCE_SLABS > 0;
static_assert(PARTNERS == 1 || (PARTNERS == 2 && BOX_KEYS > 0));
static_assert(TILE_ROWS == 64 && HALF_CHANNELS <= 256 && STAGES >= 2);
static_assert(!HAS_SCARCE || (SCARCE_SLABS == 2 && HALF_CHANNELS >= 128 && VALUES_ARE_KEYS && BLOCK_KEYS == TILE_ROWS));

struct Params {
  SequenceMap k;
  SequenceMap v;
  AttnProblem problem;
  KeySources sources;
  Division division;
  Records records;
  TensorRef max_logits;
  bool hides_softmax;  // the values' product then waits, to run under the next block's
  bool reads_once;     // no other unit has the same keys, so they may leave L2 first
  StreamState state;
};

using ScarceRows = Slabs<TILE_ROWS, 0, SCARCE_SLABS>;
using KeyRows = Slabs<BLOCK_KEYS, SCARCE_SLABS, BLOCK_SLABS>;
using QueryRows = Slabs<TILE_ROWS, SCARCE_SLABS, KEY_SLABS>;
using UnheldQueries = Slabs<TILE_ROWS, HELD_SLABS, KEY_SLABS>;
using WeightRows = SwizzledTile<TILE_ROWS, 2 * BLOCK_KEYS, 2 * BLOCK_KEYS>;
static_assert(sizeof(QueryRows) <= STAGE_BYTES && sizeof(KeyRows) <= STAGE_BYTES);

// A block's place in both rings.
struct Place {
  Cursor<STAGES> main;
  Cursor<2> scarce;

  __forceinline__ void advance() { main.advance(), scarce.advance(); }
};

struct Shared {
  static constexpr int SLAB = TILE_ROWS * SLAB_BYTES, SCARCE_AT = STAGES * STAGE_BYTES,
                       UNHELD_AT = SCARCE_AT + 2 * SCARCE_SLABS * SLAB;

  alignas(1024) char room[UNHELD_AT + (KEY_SLABS - HELD_SLABS) * SLAB];
  KeyFactors factors[STAGES];
  float rescales[STAGES][TILE_ROWS];
  float last_factors[TILE_ROWS];
  TileQueue<Piece, 3> pieces;
  Ring<STAGES> ring;
  Ring<2> scarce_ring;
  Barrier scored[STAGES];
  Barrier weighed[STAGES];
  Ring<1> ending;
  Cuts cuts;

  template <class Rows> __forceinline__ Rows& at(int byte) { return *reinterpret_cast<Rows*>(room + byte); }
  __forceinline__ KeyRows& keys(const Place& place) { return at<KeyRows>(place.main.stage * STAGE_BYTES); }
  __forceinline__ QueryRows& queries(const Place& place) { return at<QueryRows>(place.main.stage * STAGE_BYTES); }
  __forceinline__ ScarceRows& scarce(const Place& place) {
    return at<ScarceRows>(SCARCE_AT + place.scarce.stage * SCARCE_SLABS * SLAB);
  }
  __forceinline__ UnheldQueries& unheld_queries() { return at<UnheldQueries>(UNHELD_AT); }
  __forceinline__ WeightRows& weights(const Place& place) {
    return *static_cast<WeightRows*>(slab(place, KEY_SLABS - 1));
  }

  __forceinline__ void* slab(const Place& place, int index) {
    return index < SCARCE_SLABS ? scarce(place).slabs[0] + index * SLAB
                                : keys(place).slabs[0] + (index - SCARCE_SLABS) * BLOCK_KEYS * SLAB_BYTES;
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && MERGING_THREADS * sizeof(RowPiece) <= sizeof(Shared::room));

}  // namespace ok
