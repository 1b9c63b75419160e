// The arithmetic that functors are written in. V is a scalar on CUDA and a SIMD vector on the
// CPU; a comparison gives a mask for `?:`, `&`, `|` and any().
#pragma once

#include <limits>

#include "core/elementwise.h"

#ifdef __CUDACC__
#include "cuda/primitives.cuh"
#else
#include "cpu/primitives.h"
#endif

namespace paddle_ops {

template <class V>
constexpr bool kIsDouble = std::is_same_v<Element<V>, double>;

template <class V>
constexpr int kMantissaBits = std::numeric_limits<Element<V>>::digits - 1;

template <class V>
constexpr int kExponentBias = std::numeric_limits<Element<V>>::max_exponent - 1;

template <class V>
LANE_FN V infinity() {
  return splat<V>(std::numeric_limits<Element<V>>::infinity());
}

template <class V>
LANE_FN V quiet_nan() {
  return splat<V>(std::numeric_limits<Element<V>>::quiet_NaN());
}

template <class V>
LANE_FN V min_normal() {
  return splat<V>(std::numeric_limits<Element<V>>::min());
}

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
LANE_FN V evaluate_polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<V>(c0);
  } else {
    return mul_add(evaluate_polynomial(x, rest...), x, splat<V>(c0));
  }
}

}  // namespace paddle_ops
