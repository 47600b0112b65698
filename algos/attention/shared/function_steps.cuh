// What each step of a score or mask function means in a kernel; numpy_steps.py says the same in NumPy. These are
// inlined for every score, so they have no slow paths. Integers wrap, and floats are fused only where the generator
// says so, which gives every kernel the same bits.
#pragma once
#include <oprkit/numeric.cuh>

namespace ok {

struct Table {
  long long address;
  long long stride[5];  // in bytes
  int length[5];
  int last[5];  // length - 1
};

// Division by one of the function's numbers, as a multiplication. For a divisor of 0 the multiplier is 0.
struct PositionDivisor {  // of dividends from 0 to 2^30
  int multiplier;         // has the divisor's sign
  int shift;
};

struct IntDivisor {
  unsigned multiplier;
  int shift;
  int sign;  // -1 for a negative divisor, else 0
  int keep;  // 0 for a divisor of 0, else -1
};

struct LongDivisor {
  unsigned long long multiplier;
  int shift;
  int sign;
  int keep;
};

namespace steps {

// Single instructions. The compiler would write some of these as three or four.

// ptxas splits a mad.wide whose sum others share, but joins this pair.
__forceinline__ long long wide_fma(int a, int b, long long sum) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;"
      "  mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(sum)
      : "r"(a), "r"(b));
  return sum;
}

__forceinline__ int unsigned_min(int a, int b) {
  asm("min.u32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__forceinline__ float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__forceinline__ int clamp_to_last(int index, int last) {
#if __CUDA_ARCH__ >= 900
  asm("min.relu.s32 %0, %0, %1;" : "+r"(index) : "r"(last));
  return index;
#else
  return max(min(index, last), 0);
#endif
}

// Not volatile, so that scores share a load and loops shed it. A kernel must therefore not start before the table's
// writer ends.
template <class T> __forceinline__ T read_only(long long address) {
  Choose<sizeof(T) == 8, unsigned long long, unsigned> word;
  if constexpr (sizeof(T) == 1) asm("ld.global.nc.u8 %0, [%1];" : "=r"(word) : "l"(address));
  if constexpr (sizeof(T) == 2) asm("ld.global.nc.u16 %0, [%1];" : "=r"(word) : "l"(address));
  if constexpr (sizeof(T) == 4) asm("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(address));
  if constexpr (sizeof(T) == 8) asm("ld.global.nc.u64 %0, [%1];" : "=l"(word) : "l"(address));
  return bit_cast<T>(static_cast<Unsigned<sizeof(T)>>(word));
}

// Tables.

template <class T> __forceinline__ auto load(long long address) {
  if constexpr (is_same<T, bool>) {
    return read_only<uint8_t>(address) != 0;
  } else if constexpr (is_half_float<T>) {
    return to_float(read_only<T>(address));
  } else {
    return +read_only<T>(address);
  }
}

__forceinline__ int position_within(const Table& table, int axis, int position) {
  return min(unsigned(position), unsigned(table.last[axis]));
}

// As unsigned, the smaller of the two is the index itself if it is not negative, and else the one counted from the end.
__forceinline__ int index_within(const Table& table, int axis, int index) {
  return clamp_to_last(unsigned_min(index, unsigned(index) + table.length[axis]), table.last[axis]);
}

__forceinline__ int index_within(const Table& table, int axis, long long index) {
  return index_within(table, axis, int(max(min(index, 0x7fffffffll), -0x7fffffffll)));
}

template <class Stride> __forceinline__ long long advance(long long address, const Table& table, int axis, int index) {
  return is_same<Stride, int> ? wide_fma(index, int(table.stride[axis]), address)
                              : address + index * table.stride[axis];
}

// Any kind.

template <class To, class From> __forceinline__ To cast(From x) {
  if constexpr (is_same<From, float> && is_same<To, int>) {
    return __float2int_rz(x);
  } else if constexpr (is_same<From, float> && is_same<To, long long>) {
    return x == x ? __float2ll_rz(x) : 0;
  } else {
    return static_cast<To>(x);
  }
}

template <class T> __forceinline__ T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> __forceinline__ bool less(T a, T b) { return a < b; }
template <class T> __forceinline__ bool less_equal(T a, T b) { return a <= b; }
template <class T> __forceinline__ bool greater(T a, T b) { return a > b; }
template <class T> __forceinline__ bool greater_equal(T a, T b) { return a >= b; }
template <class T> __forceinline__ bool equal(T a, T b) { return a == b; }
template <class T> __forceinline__ bool not_equal(T a, T b) { return a != b; }
template <class T> __forceinline__ T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : T(0); }

// Integers and bools.

template <class I> using Bits = Unsigned<sizeof(I)>;
template <class I> constexpr int WIDTH = 8 * sizeof(I);

template <class I> __forceinline__ I bitwise_and(I a, I b) { return a & b; }
template <class I> __forceinline__ I bitwise_or(I a, I b) { return a | b; }
template <class I> __forceinline__ I bitwise_xor(I a, I b) { return a ^ b; }
template <class I> __forceinline__ I invert(I x) { return ~x; }
__forceinline__ bool invert(bool x) { return !x; }

template <class I> __forceinline__ I add(I a, I b) { return Bits<I>(a) + Bits<I>(b); }
template <class I> __forceinline__ I subtract(I a, I b) { return Bits<I>(a) - Bits<I>(b); }
template <class I> __forceinline__ I multiply(I a, I b) { return Bits<I>(a) * Bits<I>(b); }
template <class I> __forceinline__ I negative(I x) { return Bits<I>(0) - Bits<I>(x); }
template <class I> __forceinline__ I absolute(I x) { return x < 0 ? negative(x) : x; }
template <class I> __forceinline__ I minimum(I a, I b) { return min(a, b); }
template <class I> __forceinline__ I maximum(I a, I b) { return max(a, b); }
template <class I> __forceinline__ I left_shift(I x, I count) {
  return Bits<I>(count) < WIDTH<I> ? Bits<I>(x) << count : 0;
}
template <class I> __forceinline__ I right_shift(I x, I count) {
  return x >> min(Bits<I>(count), Bits<I>(WIDTH<I> - 1));
}

// With ~x = -x - 1: for x < 0, floor(x / d) = ~(~x / d), and floor(x / -d) = ~floor((x - 1) / d).
template <class I, class Divide> __forceinline__ I floored(I x, I divisor_sign, Divide by_magnitude) {
  const I moved = add(x, divisor_sign), flip = moved >> (WIDTH<I> - 1);
  return I(by_magnitude(Bits<I>(moved ^ flip))) ^ flip ^ divisor_sign;
}

__forceinline__ unsigned quotient(unsigned a, unsigned b) { return a / b; }

// `/` would be a call. Each estimate is a little low, and the second by at most 1.
__forceinline__ unsigned long long quotient(unsigned long long a, unsigned long long b) {
  double inverse = reciprocal(float(b));
  inverse = fma(fma(-double(b), inverse, 1.), inverse, inverse);
  inverse = fma(fma(-double(b), inverse, 1. - 0x1p-48), inverse, inverse);
  unsigned long long whole = double(a) * inverse;
  whole += static_cast<unsigned long long>(double(a - whole * b) * inverse);
  return whole + (a - whole * b >= b);
}

template <class I> __forceinline__ I floor_divide(I a, I b) {
  const auto by_magnitude = [&](Bits<I> x) { return quotient(x, max(Bits<I>(absolute(b)), Bits<I>(1))); };
  return where(b == 0, I(0), floored(a, b >> (WIDTH<I> - 1), by_magnitude));
}

__forceinline__ int floor_divide(int position, const PositionDivisor& by) {
  return int(wide_fma(position, by.multiplier, 0) >> (by.shift & 63));
}

__forceinline__ int floor_divide(int x, const IntDivisor& by) {
  return floored(x, by.sign, [&](unsigned n) { return __umulhi(2 * n, by.multiplier) >> by.shift; }) & by.keep;
}

__forceinline__ long long floor_divide(long long x, const LongDivisor& by) {
  const auto by_magnitude = [&](unsigned long long n) { return __umul64hi(2 * n, by.multiplier) >> by.shift; };
  return floored<long long>(x, by.sign, by_magnitude) & by.keep;
}

template <class I, class By> __forceinline__ I remainder(I a, I b, const By& by) {
  return subtract(a, multiply(floor_divide(a, by), b));
}

template <class I> __forceinline__ I remainder(I a, I b) { return remainder(a, b, b); }

// Past 63 it overflows anyway, unless the base is 0, 1 or -1, for which the exponent's parity is enough.
template <class I> __forceinline__ I power(I base, I exponent) {
  const int bounded = Bits<I>(exponent) > 63 ? 62 + (exponent & 1) : exponent;
  I result = exponent < 0 && base != 1 && base != -1 ? 0 : 1;
#pragma unroll
  for (int bit = 0; bit < 6; ++bit, base = multiply(base, base)) {
    result = multiply(result, bounded >> bit & 1 ? base : I(1));
  }
  return result;
}

// Floats. A `precise_` function serves the steps that lead to a jump.

__forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__forceinline__ float subtract(float a, float b) { return __fsub_rn(a, b); }
__forceinline__ float multiply(float a, float b) { return __fmul_rn(a, b); }
__forceinline__ float divide(float a, float b) { return multiply(a, reciprocal(b)); }
__forceinline__ float negative(float x) { return -x; }
__forceinline__ float absolute(float x) { return fabsf(x); }
__forceinline__ float minimum(float a, float b) { return min_or_nan(a, b); }
__forceinline__ float floor(float x) { return floorf(x); }
__forceinline__ float ceil(float x) { return ceilf(x); }
__forceinline__ float trunc(float x) { return truncf(x); }
__forceinline__ float rint(float x) { return rintf(x); }
__forceinline__ float exp2(float x) { return fast_exp2(x); }
__forceinline__ float exp(float x) { return fast_exp2(multiply(x, LOG2_E)); }
__forceinline__ float expm1(float x) { return expm1f(x); }
__forceinline__ float log2(float x) { return __log2f(x); }
__forceinline__ float log(float x) { return multiply(__log2f(x), LN_2); }
__forceinline__ float rsqrt(float x) { return rsqrtf(x); }
__forceinline__ float erf(float x) { return erff(x); }
__forceinline__ float arctan(float x) { return atanf(x); }
__forceinline__ float sigmoid(float x) { return reciprocal(add(exp(-x), 1.f)); }
__forceinline__ float precise_exp(float x) { return expf(x); }
__forceinline__ float precise_log(float x) { return logf(x); }
__forceinline__ float precise_log2(float x) { return log2f(x); }
__forceinline__ float precise_power(float base, float exponent) { return powf(base, exponent); }

template <class T> __forceinline__ T clamp_min(T x, T low) { return maximum(x, low); }
template <class T> __forceinline__ T clamp_max(T x, T high) { return minimum(x, high); }

// Within 3e-7. The exponential form cancels near 0, which a large cap would magnify; x itself is as close there.
__forceinline__ float tanh(float x) {
  return where(fabsf(x) < 0x1p-7f, x, fmaf(reciprocal(add(fast_exp2(multiply(x, 2 * LOG2_E)), 1.f)), -2.f, 1.f));
}

// log1pf has a branch. The second term makes up for the rounding of the sum.
__forceinline__ float log1p(float x) {
  const float sum = add(x, 1.f);
  return add(logf(sum), where(sum > 0.f && sum < infinity(), divide(subtract(x, subtract(sum, 1.f)), sum), 0.f));
}

// The hardware's sine is accurate only from -pi to pi. 2 pi is taken in two parts.
__forceinline__ float within_one_turn(float x) {
  const float turns = rintf(multiply(x, 0.15915494f));
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
}

__forceinline__ float sin(float x) { return where(fabsf(x) < 0x1p-7f, x, __sinf(within_one_turn(x))); }
__forceinline__ float cos(float x) { return __cosf(within_one_turn(x)); }

__forceinline__ float power(float base, float exponent) {
  const bool is_whole = truncf(exponent) == exponent, is_odd = is_whole && truncf(exponent / 2) != exponent / 2;
  const float magnitude =
      where(fabsf(base) == 1.f || exponent == 0.f, 1.f, exp2(multiply(exponent, log2f(fabsf(base)))));
  const bool is_complex = base < 0.f && base > minus_infinity() && !is_whole;
  return where(is_complex, not_a_number(), where(base < 0.f && is_odd, -magnitude, magnitude));
}

// Correctly rounded, as by `/` but without its call for subnormals. The refinement is NaN just where none is needed.
__forceinline__ float precise_divide(float a, float b) {
  const float rough = reciprocal(b), inverse = fmaf(fmaf(-b, rough, 1.f), rough, rough);
  const float quotient = multiply(a, inverse), refined = fmaf(fmaf(-b, quotient, a), inverse, quotient);
  return where(refined == refined, refined, multiply(a, rough));
}

__forceinline__ float precise_sqrt(float x) {
  const float inverse = rsqrtf(x), root = multiply(x, inverse);
  const float refined = fmaf(fmaf(-root, root, x), multiply(inverse, 0.5f), root);
  return where(x == 0.f || x == infinity(), x, refined);
}

// For quotients below 2^24. One that was rounded up to a whole number leaves a rest of the wrong sign.
__forceinline__ float floor_divide(float a, float b) {
  const float whole = floorf(precise_divide(a, b)), rest = where(whole == 0.f, a, fmaf(-whole, b, a));
  return where(b > 0.f ? rest < 0.f : rest > 0.f, whole - 1.f, whole);
}

__forceinline__ float remainder(float a, float b) {
  const float whole = floor_divide(a, b);
  return where(whole == 0.f, a, where(fabsf(b) == infinity() && whole == -1.f, b, fmaf(-whole, b, a)));
}

}  // namespace steps
}  // namespace ok
