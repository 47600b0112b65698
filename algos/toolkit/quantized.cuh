// Between stored values and real ones, rounded as `naive` rounds them. quantized.py makes the fields.
#pragma once
#include <oprkit/numeric.cuh>

namespace ok {

template <class T> constexpr bool is_quantized_byte = is_same<T, qint8_t> || is_same<T, quint8_t>;

// A dtype's scale and zero point. Those of floats are 1 and 0.
struct Steps {
  float scale;
  float reciprocal;  // rounded to nearest, or 0 if the scale is too extreme for `divided`
  int zero_point;
};

__forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// What turns four bytes of type T into unsigned ones, each 128 more if they were signed.
template <class T> constexpr unsigned TO_UNSIGNED = is_same<T, qint8_t> ? 0x80808080u : 0u;

// What `unsigned_byte` must subtract, to count from a zero point.
template <class T> __forceinline__ float origin_of(int zero_point) {
  return 0x1p23f + (TO_UNSIGNED<T> & 0x80) + zero_point;
}

// Through the mantissa of 2^23, as the conversion from a byte runs at an eighth of the rate.
__forceinline__ float unsigned_byte(unsigned word, int i, float origin) {
  return __uint_as_float(__byte_perm(word, 0x4b000000u, 0x7440 + i)) - origin;
}

// Saturating.
template <class T> __forceinline__ unsigned pack_bytes(int a, int b, int c, int d) {
  unsigned high, word;
  if constexpr (is_same<T, qint8_t>) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(d), "r"(c));
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(b), "r"(a), "r"(high));
  } else {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(d), "r"(c));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(b), "r"(a), "r"(high));
  }
  return word;
}

// Correctly rounded, unless x or the divisor is near the ends of float32. Two corrections cost less than a division.
__forceinline__ float divided(float x, float divisor, float reciprocal) {
  float quotient = x * reciprocal;
  quotient = fmaf(fmaf(-quotient, divisor, x), reciprocal, quotient);
  return fmaf(fmaf(-quotient, divisor, x), reciprocal, quotient);
}

// x / scale, wherever a byte can hold it.
__forceinline__ float in_steps(float x, const Steps& steps) {
  const float limit = 512.f * steps.scale;
  return divided(min_or_nan(max_or_nan(x, -limit), limit), steps.scale, steps.reciprocal);
}

// To nearest, with ties away from zero, saturating. NaN becomes 0.
__forceinline__ int round_away(float x) { return __float2int_rz(__fadd_rz(x, copysignf(0.5f, x))); }

// N adjacent elements, in registers as they lie in memory.
template <class T, int N> struct Run {
  static constexpr int BYTES = bytes_of<T>, WORDS = ceil_div(N * BYTES, 4);

  unsigned bits[WORDS] = {};

  __forceinline__ T get(int e) const { return bit_cast<T>(Unsigned<BYTES>(bits[e * BYTES / 4] >> e * BYTES % 4 * 8)); }
  // Into a place that holds zero.
  __forceinline__ void put(int e, T x) {
    bits[e * BYTES / 4] |= unsigned(bit_cast<Unsigned<BYTES>>(x)) << e * BYTES % 4 * 8;
  }

  // Without the scale.
  __forceinline__ float from_zero(int e, int zero_point) const {
    if constexpr (is_quantized_byte<T>) {
      return unsigned_byte(bits[e / 4] ^ TO_UNSIGNED<T>, e % 4, origin_of<T>(zero_point));
    } else if constexpr (is_same<T, qint32_t>) {
      return get(e);
    } else {
      return to_float(get(e));
    }
  }

  __forceinline__ float real(int e, const Steps& steps) const {
    return is_quantized_byte<T> || is_same<T, qint32_t> ? __fmul_rn(from_zero(e, steps.zero_point), steps.scale)
                                                        : from_zero(e, 0);
  }

  // Bytes saturate.
  __forceinline__ void set(const int (&whole)[N]) {
    const auto at = [&](int e) { return e < N ? whole[e % N] : 0; };
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      bits[i] = BYTES == 4 ? whole[i] : pack_bytes<T>(at(4 * i), at(4 * i + 1), at(4 * i + 2), at(4 * i + 3));
    }
  }

  __forceinline__ void set(const float (&real)[N], const Steps& steps) {
    if constexpr (is_same<T, float>) {
#pragma unroll
      for (int e = 0; e < N; ++e) bits[e] = __float_as_uint(real[e]);
    } else if constexpr (is_half_float<T>) {
#pragma unroll
      for (int e = 0; e < N; e += 2) bits[e / 2] = pack_pair<T>(real[e], real[(e + 1) % N]);
    } else {
      int whole[N];
      if (BYTES == 1 && steps.reciprocal != 0.f) {
#pragma unroll
        for (int e = 0; e < N; ++e) whole[e] = round_away(in_steps(real[e], steps)) + steps.zero_point;
      } else {
#pragma unroll
        for (int e = 0; e < N; ++e) {
          whole[e] = round_away(__fdiv_rn(real[e], steps.scale));
          if (BYTES == 1) whole[e] = min(max(whole[e], -512), 512) + steps.zero_point;
        }
      }
      set(whole);
    }
  }

  // These two move aligned pieces of PIECE elements in global memory. The one from element e is at `place(e)`,
  // if e < count.
  template <int PIECE, class Place> __forceinline__ void load(Place place, int count) {
    static_assert(N % PIECE == 0);
#pragma unroll
    for (int e = 0; e < N; e += PIECE) {
      const Piece<PIECE> piece = e < count ? *reinterpret_cast<const Piece<PIECE>*>(place(e)) : Piece<PIECE>{};
#pragma unroll
      for (int i = 0; 4 * i < PIECE * BYTES; ++i) bits[e * BYTES / 4 + i] |= unsigned(piece.at[i]) << e * BYTES % 4 * 8;
    }
  }

  template <int PIECE, class Place> __forceinline__ void store(Place place, int count) const {
    static_assert(N % PIECE == 0);
#pragma unroll
    for (int e = 0; e < N; e += PIECE) {
      Piece<PIECE> piece;
#pragma unroll
      for (int i = 0; 4 * i < PIECE * BYTES; ++i) piece.at[i] = bits[e * BYTES / 4 + i] >> e * BYTES % 4 * 8;
      if (e < count) piece.store(place(e));
    }
  }

  // These two move all of it, at an address that is aligned to its size or to 16 bytes.
  static __forceinline__ Run from(const T* first) {
    Run run;
    run.load<WIDEST_PIECE>([first](int e) { return first + e; }, N);
    return run;
  }

  __forceinline__ void store(T* first) const {
    store<WIDEST_PIECE>([first](int e) { return first + e; }, N);
  }

 private:
  static constexpr int WIDEST_PIECE = N < elements_a_word<T> ? N : elements_a_word<T>;

  template <int COUNT> struct alignas(COUNT* BYTES) Piece {
    Unsigned < COUNT* BYTES<4 ? COUNT * BYTES : 4> at[ceil_div(COUNT * BYTES, 4)];

    // The compiler splits some wide stores into words, which then take four times as long.
    __forceinline__ void store(void* target) const {
      if constexpr (COUNT * BYTES == 16) {
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(at[0]), "r"(at[1]), "r"(at[2]),
                     "r"(at[3]));
      } else if constexpr (COUNT * BYTES == 8) {
        asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(at[0]), "r"(at[1]));
      } else {
        *static_cast<Piece*>(target) = *this;
      }
    }
  };
};

}  // namespace ok
