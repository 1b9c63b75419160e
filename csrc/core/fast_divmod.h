// Division of n < 2^31 by a multiplication (Granlund and Montgomery, 1994): with
// 2^(s-1) < d <= 2^s, n / d = (n * (floor(2^(32+s) / d) + 1)) >> (32 + s). The 33rd bit of that
// factor becomes the "+ n".
#pragma once

#include "core/types.h"

namespace paddle_ops {

struct FastDivmod {
  uint32_t divisor, multiplier, shift;

  FastDivmod() = default;

  FastDivmod(int64_t d) : divisor(d), shift(0) {
    while ((int64_t{1} << shift) < d) ++shift;
    multiplier = (uint64_t{1} << (32 + shift)) / d + 1;
  }

  LANE_FN uint32_t quotient(uint32_t n) const {
#ifdef __CUDACC__
    return (__umulhi(n, multiplier) + n) >> shift;
#else
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
#endif
  }

  // Returns the remainder, and replaces n with the quotient.
  LANE_FN uint32_t divmod(uint32_t& n) const {
    const uint32_t dividend = n;
    n = quotient(n);
    return dividend - n * divisor;
  }
};

}  // namespace paddle_ops
