// Pooling of RUN channels a thread, which it loads PIECE at a time. Images are [outer, block, height, width, inner].
// Constants: Elem, DstElem, MODE, THREADS, RUN, PIECE; LONE_H and LONE_W, a window that one thread reads, or else TEAM,
// the threads that share one; and IS_PLANAR, if channels lie apart, so that neighbouring threads take neighbouring
// pixels.
#include <oprkit/early_start.cuh>
#include <oprkit/params.cuh>
#include "../../toolkit/quantized.cuh"
#include "../pixels.cuh"

using namespace ok;

enum Mode { MAX, AVERAGE, AVERAGE_COUNT_EXCLUDE_PADDING };

struct Length {
  long long value;
  Divisor quick;  // if dst has under 2^31 runs
};

struct Params {
  TensorRef src;
  TensorRef dst;
  long long count;  // of runs in dst
  long long channels;
  Length blocks;  // if IS_PLANAR, of RUN channels each
  Length runs;    // of one pixel in a block
  Length rows;
  Length columns;
  Pair image;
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
#pragma unroll
    for (int i = 0; i < PARTS; ++i) {
      if constexpr (BY_PAIRS) {
        // Even and odd bytes, as the upper halves of unsigned 16-bit numbers, whose lower halves only break ties.
        include(i, (run.bits[i / 2] ^ TO_UNSIGNED<Elem>) << (i % 2 ? 0 : 8));
      } else if constexpr (IS_INTEGER) {
        parts_[i] = add_byte(parts_[i], run.bits[i / 4], i % 4);
      } else {
        include(i, run.from_zero(i, 0));
      }
    }
  }

  __forceinline__ void add(const Pool& other) {
#pragma unroll
    for (int i = 0; i < PARTS; ++i) include(i, other.parts_[i]);
  }

  // `inside` of the window's `pixels` were added.
  __forceinline__ Run<DstElem, RUN> finish(const Params& p, int inside, int pixels) const {
    Run<DstElem, RUN> run;
    if constexpr (BY_PAIRS) {
#pragma unroll
      for (int i = 0; i < Pixels::WORDS; ++i) {
        run.bits[i] = __byte_perm(parts_[2 * i], parts_[2 * i + 1], 0x7351) ^ TO_UNSIGNED<Elem>;
      }
    } else {
      const int counted = MODE == AVERAGE ? pixels : inside,
                rest = (counted - inside) * p.padding - counted * p.src_steps.zero_point;
      const float reciprocal = __frcp_rn(counted);
      float real[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) {
        real[e] = MODE == MAX  ? parts_[e]
                  : IS_INTEGER ? divided(parts_[e] + rest, counted, reciprocal)
                               : parts_[e] * reciprocal;
      }
      if (IS_INTEGER && p.src_steps.scale == 1.f && p.dst_steps.scale == 1.f) {
        int whole[RUN];
#pragma unroll
        for (int e = 0; e < RUN; ++e) whole[e] = round_away(real[e]) + p.dst_steps.zero_point;
        run.set(whole);
      } else {
#pragma unroll
        for (int e = 0; e < RUN * IS_INTEGER; ++e) real[e] = __fmul_rn(real[e], p.src_steps.scale);
        run.set(real, p.dst_steps);
      }
    }
    return run;
  }

 private:
  using Part = Choose<IS_INTEGER, int, float>;

  __forceinline__ void include(int i, Part part) {
    parts_[i] = BY_PAIRS      ? Part(int(__vmaxu2(parts_[i], part)))
                : MODE == MAX ? Part(max_or_nan(parts_[i], part))
                              : parts_[i] + part;
  }

  static __forceinline__ int add_byte(int sum, unsigned word, int i) {
    if constexpr (is_same<Elem, quint8_t>) {
      asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1 << 8 * i));
    } else {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1 << 8 * i));
    }
    return sum;
  }

  Part parts_[PARTS];
};

struct Place {
  long long outer;
  long long block;
  Pair at;
  long long inner;
  int count;  // of its channels that exist
};

// Takes the innermost axis off an index.
__forceinline__ int split(int& index, const Length& length) {
  const Quotient found = divide(index, length.quick);
  index = found.whole;
  return found.rest;
}

__forceinline__ long long split(long long& index, const Length& length) {
  const long long rest = index % length.value;
  index /= length.value;
  return rest;
}

template <class Index> __forceinline__ Place find_place(const Params& p, Index index) {
  const long long run = IS_PLANAR ? 0 : split(index, p.runs);
  const int w = split(index, p.columns), h = split(index, p.rows);
  const long long block = split(index, p.blocks);
  if (IS_PLANAR) return {index, 0, {h, w}, block * RUN, int(min(p.channels - block * RUN, 1ll * RUN))};
  return {index, block, {h, w}, run * RUN, RUN};
}

// Of `length` pixels from `first` on, those within `side`.
__forceinline__ int count_inside(int first, int length, int side) {
  return max(min(first + length, side) - max(first, 0), 0);
}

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
  const auto read = [&](int i, int j) {
    const Elem* const first = window + i * p.src.stride[2] + j * p.src.stride[3];
    Pixels run;
    run.load<PIECE>([&](int e) { return first + e * p.src.stride[4]; }, exists(i, j) ? place.count : 0);
    return exists(i, j) ? run : nothing;
  };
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
    if (member < half) pool.add(pools[threadIdx.x + half * (IS_PLANAR ? 1 : THREADS / TEAM)]);
  }
  if (TEAM > 1) __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) pooling_windows(const __grid_constant__ Params p) {
  constexpr int TEAMS = THREADS / TEAM;
  const int team = IS_PLANAR ? threadIdx.x / TEAM : threadIdx.x % TEAMS;
  const int member = IS_PLANAR ? threadIdx.x % TEAM : threadIdx.x / TEAMS;
  wait_for_previous_kernel();
  for (long long first = 1ll * blockIdx.x * TEAMS; first < p.count; first += 1ll * gridDim.x * TEAMS) {
    const long long index = min(first + team, p.count - 1);
    const Place place = p.count >> 31 ? find_place(p, index) : find_place(p, int(index));
    const Pair corner{place.at.h * p.stride.h - p.pad.h, place.at.w * p.stride.w - p.pad.w};
    Pool pool;
    pool.clear();
    read_window(pool, p, place, corner, member);
    join_team(pool, member);
    if (member || first + team >= p.count) continue;
    const int inside =
        count_inside(corner.h, p.window_h, p.image.h) * count_inside(corner.w, p.window_w.value, p.image.w);
    DstElem* const target = element<DstElem>(p.dst, place.outer, place.block, place.at.h, place.at.w, place.inner);
    pool.finish(p, inside, p.window_h * p.window_w.value)
        .store<PIECE>([&](int e) { return target + e * p.dst.stride[4]; }, place.count);
  }
}
