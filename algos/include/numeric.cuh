// Element types and arithmetic. No CUDA header is included, so kernels compile wherever NVRTC loads.
#pragma once

namespace ok {

// A dtype given to load_kernel as a constant names one of these.
using float32_t = float;
using int32_t = int;
using qint32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using qint8_t = signed char;
using quint8_t = unsigned char;
using bool_t = bool;
struct float16_t {
  unsigned short bits;
};
struct bfloat16_t {
  unsigned short bits;
};
struct qfloat8_t {
  unsigned char bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class T> constexpr bool is_half_float = is_same<T, float16_t> || is_same<T, bfloat16_t>;

// Signed, unlike sizeof. A word is 16 bytes, the most that a thread moves at once.
template <class T> constexpr int bytes_of = sizeof(T);
template <class T> constexpr int elements_a_word = 16 / bytes_of<T>;

template <bool FIRST, class A, class B> struct Chosen {
  using Type = A;
};
template <class A, class B> struct Chosen<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B> using Choose = typename Chosen<FIRST, A, B>::Type;

template <int BYTES>
using Unsigned =
    Choose<BYTES == 1, uint8_t, Choose<BYTES == 2, unsigned short, Choose<BYTES == 4, unsigned, unsigned long long>>>;

template <class To, class From> __forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

__forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }
__forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }
__forceinline__ float not_a_number() { return __uint_as_float(0x7fffffffu); }
__forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

// Quantised types give their stored value, without the scale or the zero point.
__forceinline__ float to_float(float x) { return x; }
__forceinline__ float to_float(qint8_t x) { return x; }
__forceinline__ float to_float(quint8_t x) { return x; }
__forceinline__ float to_float(bfloat16_t x) { return __uint_as_float(unsigned(x.bits) << 16); }
__forceinline__ float to_float(float16_t x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
__forceinline__ float to_float(qfloat8_t x) {
  // sm_80 has no e4m3 conversion. Move the fields into a float32 and fix the exponent's bias; subnormals follow.
  const unsigned sign = (x.bits & 0x80u) << 24, magnitude = x.bits & 0x7fu;
  return __uint_as_float(magnitude == 0x7f ? 0x7fffffffu : sign | magnitude << 20) * 0x1p120f;
}

// Two 16-bit floats in one register, `low` at the lower address.
template <class T> __forceinline__ unsigned pack_pair(float low, float high) {
  static_assert(is_half_float<T>, "pack_pair takes float16 or bfloat16 elements");
  unsigned pair;
  if constexpr (is_same<T, float16_t>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T> __forceinline__ T from_float(float x) {
  if constexpr (is_same<T, float>) {
    return x;
  } else {
    return T{static_cast<unsigned short>(pack_pair<T>(x, 0.f))};
  }
}

__forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float TANH_SERIES_REACH = 0.25f;

__forceinline__ float tanh_series(float x) {
  const float square = x * x;
  return fmaf(x * square, fmaf(square, fmaf(square, -17.f / 315, 2.f / 15), -1.f / 3), x);
}

// tanh.approx is good to only 11 bits, which a softcap of 50 would magnify. Near 0 the exponential form cancels.
__forceinline__ float fast_tanh(float x) {
  return fabsf(x) < TANH_SERIES_REACH ? tanh_series(x) : 1.f - __fdividef(2.f, fast_exp2(2.f * LOG2_E * x) + 1.f);
}

// Reductions over groups of LANES lanes, APART from one another; every lane gets the result.
template <int LANES, int APART = 1> __forceinline__ float lanes_max(float x) {
#pragma unroll
  for (int step = APART; step < LANES * APART; step *= 2) x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}

template <int LANES, int APART = 1> __forceinline__ float lanes_sum(float x) {
#pragma unroll
  for (int step = APART; step < LANES * APART; step *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

// The sum over this lane and those before it.
__forceinline__ int running_sum(int x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(WHOLE_WARP, x, step);
    x += threadIdx.x % 32 >= step ? earlier : 0;
  }
  return x;
}

}  // namespace ok
