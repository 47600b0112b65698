// Pooling of RUN channels a thread. Images are [outer, block, height, width, inner].
// Constants: Elem, DstElem, MODE, THREADS, RUN; LONE_H and LONE_W, a window that one thread reads, or else TEAM, the threads
// that share one, and TEAM_IS_ABREAST, whether those are neighbours, as suits planar channels.
#include <oprkit/early_start.cuh>
#include <oprkit/params.cuh>
#include "../../toolkit/quantized.cuh"
#include "../pixels.cuh"

using namespace ok;

enum Mode { MAX, AVERAGE, AVERAGE_COUNT_EXCLUDE_PADDING };

struct Params {
  TensorRef src;
  TensorRef dst;
  long long count;  // of runs in dst
  long long blocks;
  long long runs;  // of one pixel
  Pair image;
  Pair result;
  Pair pad;
  Pair stride;
  int window_h;
  Divisor window_w;
  int padding;  // real zero, as src stores it
  Steps src_steps;
  Steps dst_steps;
};

using Pixels = Run<Elem, RUN>;

// The maximum or the sum so far. Quantised values count as they are stored.
class Pool {
  static constexpr bool IS_INTEGER = is_quantized_byte<Elem>, BY_PAIRS = IS_INTEGER && MODE == MAX;
  static constexpr int PARTS = BY_PAIRS ? 2 * Pixels::WORDS : RUN;

 public:
  __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < PARTS; ++i) parts_[i] = MODE == MAX && !IS_INTEGER ? minus_infinity() : 0;
  }

  __forceinline__ void add(const Pixels& run) {
    Pool one;
#pragma unroll
    for (int i = 0; i < PARTS; ++i) {
      if constexpr (BY_PAIRS) {
        // Even and odd bytes, as the upper halves of unsigned 16-bit numbers, whose lower halves only break ties.
        one.parts_[i] = (run.bits[i / 2] ^ TO_UNSIGNED<Elem>) << (i % 2 ? 0 : 8);
      } else if constexpr (IS_INTEGER) {
        one.parts_[i] = int(run.bits[i / 4] << 24 - i % 4 * 8) >> 24 & (is_same<Elem, quint8_t> ? 0xff : -1);
      } else {
        one.parts_[i] = run.from_zero(i, 0);
      }
    }
    add(one);
  }

  __forceinline__ void add(const Pool& other) {
#pragma unroll
    for (int i = 0; i < PARTS; ++i) {
      if constexpr (BY_PAIRS) {
        parts_[i] = __vmaxu2(parts_[i], other.parts_[i]);
      } else {
        parts_[i] = MODE == MAX ? max_or_nan(parts_[i], other.parts_[i]) : parts_[i] + other.parts_[i];
      }
    }
  }

  // `inside` of the window's `pixels` were added.
  __forceinline__ Run<DstElem, RUN> finish(const Params& p, int inside, int pixels) const {
    Run<DstElem, RUN> run;
    if constexpr (BY_PAIRS) {
#pragma unroll
      for (int i = 0; i < Pixels::WORDS; ++i) run.bits[i] = __byte_perm(parts_[2 * i], parts_[2 * i + 1], 0x7351) ^ TO_UNSIGNED<Elem>;
    } else {
      const int counted = MODE == AVERAGE ? pixels : inside, rest = (counted - inside) * p.padding - counted * p.src_steps.zero_point;
      float real[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) {
        real[e] = MODE == MAX ? parts_[e] : __fmul_rn(__fdiv_rn(parts_[e] + rest, counted), p.src_steps.scale);
      }
      run.set(real, p.dst_steps);
    }
    return run;
  }

 private:
  Choose<IS_INTEGER, int, float> parts_[PARTS];
};

struct Place {
  long long outer;
  long long block;
  Pair at;
  long long inner;
};

// Much faster where an unsigned can hold the index.
template <class Index> __forceinline__ Place find_place(const Params& p, Index index) {
  const Index pixel = index / Index(p.runs);
  const auto [image, h, w] = find_pixel(p.result, pixel);
  const Index outer = Index(image) / Index(p.blocks);
  return {static_cast<long long>(outer), image - static_cast<long long>(outer) * p.blocks, {h, w},
          static_cast<long long>(index - pixel * Index(p.runs)) * RUN};
}

// Of `length` pixels from `first` on, those within `side`.
__forceinline__ int count_inside(int first, int length, int side) { return max(min(first + length, side) - max(first, 0), 0); }

// What stands for a pixel outside the image, so that no branch keeps the loads apart.
template <class T> __forceinline__ Run<T, RUN> neutral() {
  Run<T, RUN> run;
#pragma unroll
  for (int e = 0; e < RUN * (MODE == MAX); ++e) {
    if constexpr (is_quantized_byte<T>) {
      run.put(e, TO_UNSIGNED<T> & 0x80);
    } else {
      run.put(e, from_float<T>(minus_infinity()));
    }
  }
  return run;
}

__forceinline__ void read_window(Pool& pool, const Params& p, const Place& place, const Pair& corner, int member) {
  const Elem* const window = element<Elem>(p.src, place.outer, place.block, corner.h, corner.w, place.inner);
  const auto exists = [&](int i, int j) { return is_inside(p.image, corner.h + i, corner.w + j); };
  const Pixels nothing = neutral<Elem>();
  const auto read = [&](int i, int j) { return exists(i, j) ? Pixels::from(window + i * p.src.stride[2] + j * p.src.stride[3]) : nothing; };
  if constexpr (TEAM == 1) {
#pragma unroll
    for (int tap = 0; tap < LONE_H * LONE_W; ++tap) pool.add(read(tap / LONE_W, tap % LONE_W));
  } else {
#pragma unroll 4
    for (int tap = member; tap < p.window_h * p.window_w.value; tap += TEAM) {
      const auto [i, j] = divide(tap, p.window_w);
      pool.add(read(i, j));
    }
  }
}

// By the whole block. The team's first member gets the result, in an order that is always the same.
__forceinline__ void join_team(Pool& pool, int member) {
  __shared__ Pool pools[TEAM > 1 ? THREADS : 1];
#pragma unroll
  for (int half = TEAM / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) pools[threadIdx.x] = pool;
    __syncthreads();
    if (member < half) pool.add(pools[threadIdx.x + half * (TEAM_IS_ABREAST ? 1 : THREADS / TEAM)]);
  }
  if (TEAM > 1) __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) pooling_windows(const __grid_constant__ Params p) {
  constexpr int TEAMS = THREADS / TEAM;
  const int team = TEAM_IS_ABREAST ? threadIdx.x / TEAM : threadIdx.x % TEAMS;
  const int member = TEAM_IS_ABREAST ? threadIdx.x % TEAM : threadIdx.x / TEAMS;
  wait_for_previous_kernel();
  for (long long first = 1ll * blockIdx.x * TEAMS; first < p.count; first += 1ll * gridDim.x * TEAMS) {
    const long long index = min(first + team, p.count - 1);
    const Place place = p.count >> 32 ? find_place(p, index) : find_place(p, unsigned(index));
    const Pair corner{place.at.h * p.stride.h - p.pad.h, place.at.w * p.stride.w - p.pad.w};
    Pool pool;
    pool.clear();
    read_window(pool, p, place, corner, member);
    join_team(pool, member);
    if (member || first + team >= p.count) continue;
    const int inside = count_inside(corner.h, p.window_h, p.image.h) * count_inside(corner.w, p.window_w.value, p.image.w);
    pool.finish(p, inside, p.window_h * p.window_w.value)
        .store(element<DstElem>(p.dst, place.outer, place.block, place.at.h, place.at.w, place.inner));
  }
}
