// Division by a number that the host knows, as one multiplication. toolkit/divisor.py makes the fields.
#pragma once

namespace ok {

struct Divisor {
  int value;
  unsigned multiplier;
  int shift;
};

struct Quotient {
  int whole;
  int rest;
};

// `index` is not negative.
__forceinline__ Quotient divide(int index, const Divisor& by) {
  const int whole = static_cast<unsigned long long>(unsigned(index)) * by.multiplier >> by.shift;
  return {whole, index - whole * by.value};
}

}  // namespace ok
