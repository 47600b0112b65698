// A small matrix product for sm_90a, where the time goes to latency: a block takes one tile of 64 x COLUMNS, and one
// thread has most of its loads in flight at once. The grid is [tiles across, tiles down, batch].
// Constants: Elem, COLUMNS, STAGES, SHARED_BYTES, and A_BY_ROWS and B_BY_ROWS: whether a matrix's rows are dense.
#include <oprkit/early_start.cuh>
#include <oprkit/wgmma.cuh>

using namespace ok;

constexpr int DEPTH = 64;

struct Operand {
  TensorMap map;  // [dense axis, other axis, batch, 1]
  bool is_batched;
};

struct Params {
  Operand a;
  Operand b;
  Operand c;
  const Elem* bias;  // or null
  long long bias_batch_stride;
  int n;
  int k;
};

// WIDTH rows of a, or columns of b, by DEPTH terms of their sums.
template <int WIDTH, bool TERMS_ARE_DENSE> struct OperandTile {
  static constexpr int ROWS = TERMS_ARE_DENSE ? WIDTH : DEPTH, BYTES = bytes_of<Elem> * WIDTH * DEPTH / ROWS;
  SwizzledTile<ROWS, BYTES, 128> tile;

  __forceinline__ void load(const Operand& from, int first, int first_term, Barrier& done) {
    const BoxCorner corner{{TERMS_ARE_DENSE ? first : first_term, from.is_batched ? int(blockIdx.z) : 0, 0}};
#pragma unroll
    for (int slab = 0; slab < BYTES / 128; ++slab) {
      load_box(tile.slabs[slab], from.map, (TERMS_ARE_DENSE ? first_term : first) + 64 * slab, corner, done);
    }
  }

  __forceinline__ unsigned long long describe(int term) const {
    return describe_operand<ROWS, 128>(&tile, term * (TERMS_ARE_DENSE ? bytes_of<Elem> : 128));
  }
};

struct Stage {
  OperandTile<64, A_BY_ROWS> a;
  OperandTile<COLUMNS, !B_BY_ROWS> b;
};

struct Shared {
  Stage stages[STAGES];
  SwizzledTile<64, COLUMNS * bytes_of<Elem>, 128> c;
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ void load_operands(Shared& shared, const Params& p) {
  Cursor<STAGES> at;
#pragma unroll 1
  for (int term = 0; term < p.k; term += DEPTH, at.advance()) {
    Barrier& full = shared.ring.full[at.stage];
    shared.ring.wait_empty(at);
    full.arrive_expecting(sizeof(Stage));
    shared.stages[at.stage].a.load(p.a, 64 * blockIdx.y, term, full);
    shared.stages[at.stage].b.load(p.b, COLUMNS * blockIdx.x, term, full);
  }
}

__forceinline__ void multiply(Shared& shared, int k, float (&sums)[COLUMNS / 2]) {
  Cursor<STAGES> loaded, freed;
#pragma unroll 1
  for (int first = 0; first < k; first += DEPTH, loaded.advance()) {
    const Stage& stage = shared.stages[loaded.stage];
    shared.ring.wait_full(loaded);
    wgmma_fence();
#pragma unroll
    for (int term = 0; term < DEPTH; term += 16) {
      Wgmma<COLUMNS>::shared_a<Elem, true, !A_BY_ROWS, B_BY_ROWS>(sums, stage.a.describe(term), stage.b.describe(term));
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (first > 0) shared.ring.release(freed);
  }
  wgmma_wait<0>(sums);
}

__forceinline__ void compute_tile(Shared& shared, const Params& p) {
  // The bias loads under the products.
  Elem bias[COLUMNS / 4];
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; ++i) {
    const int column = COLUMNS * blockIdx.x + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    bias[i] = p.bias && column < p.n ? p.bias[blockIdx.z * p.bias_batch_stride + column] : Elem{};
  }
  float sums[COLUMNS / 2] = {};
  pin(sums);
  multiply(shared, p.k, sums);

  unsigned pairs[COLUMNS / 4];
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; ++i) {
    pairs[i] =
        pack_pair<Elem>(sums[2 * i] + to_float(bias[i / 2 * 2]), sums[2 * i + 1] + to_float(bias[i / 2 * 2 + 1]));
  }
  shared.c.write_rows(threadIdx.x / 32 * 16, pairs);
  fence_async_proxy();
  named_barrier_sync<128>(1);
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int slab = 0; slab < COLUMNS / 64; ++slab) {
    store_box(shared.c.slabs[slab], p.c.map, COLUMNS * blockIdx.x + 64 * slab,
              {{64 * int(blockIdx.y), int(blockIdx.z), 0}});
  }
  drain_stores();
}

extern "C" __global__ void __launch_bounds__(160, 1) matrix_mul_wgmma(const __grid_constant__ Params p) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    prefetch_map(p.a.map), prefetch_map(p.b.map), prefetch_map(p.c.map);
    shared.ring.init(1, 4);
    publish_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (uniform(threadIdx.x / 32) < 4) {
    compute_tile(shared, p);
  } else if (elect_one()) {
    load_operands(shared, p);
  }
}
