// Attention over a latent or wide head, or over chosen slots, on mma.sync. Four warps share a strip of 16 rows. Each
// multiplies a quarter of Q's channels, all add up those parts and take the same softmax, and each sums a quarter of V.
// Constants: STAGES, SHARED_BYTES, and those of latent_rows.cuh.
#include <oprkit/early_start.cuh>
#include "latent_merge.cuh"
#include "latent_rows.cuh"

using namespace ok;

constexpr int STRIPS = TILE_ROWS / STRIP_ROWS, THREADS = 128 * STRIPS;
constexpr int QUARTER_CHANNELS = VALUE_SLABS * SLAB_CHANNELS / 4, SCORES = BLOCK_KEYS / 2;

struct Params {
  AttnProblem problem;
  KeySources sources;
  Division division;
  Records records;
  TensorRef max_logits;
  StreamState state;
};

using KeyRows = Slabs<BLOCK_KEYS, 0, BLOCK_SLABS>;

struct Shared {
  KeyRows keys[STAGES];
  float4 parts[STRIPS][4][SCORES / 4][32];
  KeyFactors factors[STAGES];
  Cuts cuts;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(THREADS == MERGING_THREADS && THREADS * sizeof(RowPiece) <= sizeof(Shared::keys) + sizeof(Shared::parts));

__forceinline__ int own_strip() { return threadIdx.x / 128; }
__forceinline__ int own_quarter() { return threadIdx.x / 32 % 4; }

// A warp has 16 channels of each slab.
struct Queries {
  unsigned pairs[KEY_SLABS][4];

  __forceinline__ Queries(const PieceStrip& strip) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [head, query] = strip[own_row(row)];
      const Elem* const source =
          element<Elem>(strip.problem.q, strip.piece.batch, strip.piece.query_start + query, head);
#pragma unroll
      for (int i = 0; i < 2 * KEY_SLABS; ++i) {
        const int channel = i / 2 * SLAB_CHANNELS + own_quarter() * 16 + i % 2 * 8 + own_first_column();
        const bool exists = query < strip.piece.queries && channel < HEAD_SIZE;
        pairs[i / 2][i % 2 * 2 + row] = exists ? *reinterpret_cast<const unsigned*>(source + channel) : 0;
      }
    }
  }
};

__forceinline__ void leave_part(Shared& shared, const Queries& queries, KeyRows& keys) {
  const unsigned lane = threadIdx.x % 32, own_byte = own_quarter() * 32 + lane / 8 % 2 * 16;
  float part[SCORES] = {};
#pragma unroll
  for (int slab = 0; slab < KEY_SLABS; ++slab) {
#pragma unroll
    for (int key = 0; key < BLOCK_KEYS; key += 16) {
      unsigned from[4];
      load_matrices(from, keys.at(key + lane / 16 * 8 + lane % 8, slab * SLAB_BYTES + own_byte));
      mma<Elem>(part + key / 2, queries.pairs[slab], from[0], from[1]);
      mma<Elem>(part + key / 2 + 4, queries.pairs[slab], from[2], from[3]);
    }
  }
#pragma unroll
  for (int e = 0; e < SCORES; e += 4) {
    shared.parts[own_strip()][own_quarter()][e / 4][lane] = {part[e], part[e + 1], part[e + 2], part[e + 3]};
  }
}

__forceinline__ void add_parts(float (&scores)[SCORES], const Shared& shared) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
    for (int e = 0; e < SCORES; e += 4) {
      const float4 part = shared.parts[own_strip()][quarter][e / 4][threadIdx.x % 32];
      scores[e] += part.x, scores[e + 1] += part.y, scores[e + 2] += part.z, scores[e + 3] += part.w;
    }
  }
}

__forceinline__ void add_values(float (&context)[QUARTER_CHANNELS / 2], const unsigned (&weights)[SCORES / 2],
                                KeyRows& keys) {
  const unsigned lane = threadIdx.x % 32,
                 first_byte = FIRST_VALUE_SLAB * SLAB_BYTES + 2 * own_quarter() * QUARTER_CHANNELS + lane / 16 * 16;
#pragma unroll
  for (int key = 0; key < BLOCK_KEYS; key += 16) {
#pragma unroll
    for (int channel = 0; channel < QUARTER_CHANNELS; channel += 16) {
      unsigned from[4];
      load_matrices_transposed(from, keys.at(key + lane % 16, first_byte + 2 * channel));
      mma<Elem>(context + channel / 2, weights + key / 4, from[0], from[1]);
      mma<Elem>(context + channel / 2 + 4, weights + key / 4, from[2], from[3]);
    }
  }
}

__forceinline__ void compute(Shared& shared, const Params& p, const Piece& piece) {
  const PieceStrip strip{p.problem, p.division, piece, own_strip() * STRIP_ROWS};
  const bool has_rows = strip[0].query < piece.queries;
  const int blocks = (piece.end_key - piece.first_key) / BLOCK_KEYS;
  int spoils = piece.is_spoiled, found = RowLoader<THREADS>::look_up_own(p.sources, p.division, piece, piece.first_key);
  const auto start_loading = [&](int block) {
    if (const int stage = block % STAGES; block < blocks) {
      const int first_key = piece.first_key + block * BLOCK_KEYS;
      const RowLoader<THREADS> rows(p, piece, first_key, found, spoils);
      found = RowLoader<THREADS>::look_up_own(p.sources, p.division, piece, first_key + BLOCK_KEYS);
      rows.copy(shared.keys[stage]);
      rows.read_factors(shared.factors[stage], p.sources.scales, piece, p.state);
    }
    end_copy_group();
  };
#pragma unroll 1
  for (int block = 0; block < STAGES - 1; ++block) start_loading(block);

  const Queries queries(strip);
  PieceSoftmax softmax(strip);
  float context[QUARTER_CHANNELS / 2] = {}, factors[2];
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    KeyRows& keys = shared.keys[block % STAGES];
    wait_for_copy_groups<STAGES - 2>();
    RowLoader<THREADS>::widen(keys);
    __syncthreads();
    start_loading(block + STAGES - 1);
    if (has_rows) leave_part(shared, queries, keys);
    __syncthreads();
    if (!has_rows) continue;
    float scores[SCORES] = {};
    unsigned weights[SCORES / 2];
    add_parts(scores, shared);
    softmax.absorb(scores, weights, factors, shared.factors[block % STAGES], p.problem.rules,
                   piece.first_key + block * BLOCK_KEYS);
    scale_rows(context, factors);
    add_values(context, weights, keys);
  }
  softmax.finish(factors, strip, p.records, p.max_logits, __syncthreads_or(spoils), own_quarter() == 0);
  write_context(context, factors, own_quarter() * QUARTER_CHANNELS, strip, p.records);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_latent_mma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  wait_for_previous_kernel();
  tend_to_batch(p.problem, p.state, thread_in_grid(), threads_in_grid());
  if (HAS_KEY_SLOTS) report_bad_lengths(p.division.users.lengths, p.state, thread_in_grid(), threads_in_grid());
  Cuts& cuts = shared_memory[0].cuts;
  BlockCounters& counters = *reinterpret_cast<BlockCounters*>(p.state.counters);
  PiecePicker picker(p.problem, p.division, p.records, cuts, counters, threadIdx.x == 0);
  for (Piece piece = picker.next(); piece.batch >= 0; piece = picker.next()) compute(shared_memory[0], p, piece);

  __syncthreads();
  if (cuts.may_exist) {
    if (threadIdx.x == 0) cuts.share = counters.meet(cuts.announce(p.division, p.records, counters));
    __syncthreads();
    merge_cut_units(p, cuts.share, shared_memory, 1);
  }
  if (threadIdx.x == 0) cuts.leave(p.records, counters);
}
