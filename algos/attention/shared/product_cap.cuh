// A softcap that is the only rule, as a rising function from q·k to the logit in powers of two. Near 0 it is a
// polynomial, whose instructions fit between the softmax's exponentials. product_cap.py makes the fields.
#pragma once
#include <oprkit/numeric.cuh>

namespace ok {

struct ProductCap {
  float linear;
  float cubic;
  float quintic;
  float reach;  // of the polynomial
  float to_power;
  float limit;
};

// The logit less `base`. Also right for a hidden score, which is -inf.
__forceinline__ float capped_near(const ProductCap& cap, float product, float base) {
  const float square = product * product;
  return fmaf(product, fmaf(square, fmaf(square, cap.quintic, cap.cubic), cap.linear), -base);
}

__forceinline__ float capped(const ProductCap& cap, float product, float base) {
  const float far = fmaf(__fdividef(1.f, fast_exp2(product * cap.to_power) + 1.f), -2.f * cap.limit, cap.limit) - base;
  return fabsf(product) >= cap.reach && product != minus_infinity() ? far : capped_near(cap, product, base);
}

// A number that rises as a negative product falls, but is 0 for -inf.
__forceinline__ unsigned depth_of(float product) { return __float_as_uint(product) + (1u << 23); }

}  // namespace ok
