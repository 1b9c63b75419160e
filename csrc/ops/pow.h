// x^y with C99's special values, for any exponent, for specialized scalar exponents, and for
// integers.
#pragma once

#include "ops/logarithm.h"

namespace paddle_ops {

// The gradient of x^y in x, given x^(y-1).
template <class V>
LANE_FN V compute_base_gradient(V grad_output, V y, V lower_power) {
  return select(y == 0, V{}, grad_output * (y * lower_power));
}

struct Pow : Elementwise<2, 0b10> {
  static constexpr bool kAnyInputBroadcasts = true;
  static constexpr bool kHasFastPath = true;
  bool computes_dy = true;

  template <class V>
  static LANE_FN auto is_fast_path_input(V x, V y) {
    return (x >= min_normal<V>()) & (x < infinity<V>()) & (absolute(y) < infinity<V>());
  }

  template <bool ApproximateMath, bool FastPath, class V>
  LANE_FN V forward(MathPolicy<ApproximateMath, FastPath> policy, V x, V y) const {
    const Logarithm<V, ApproximateMath> log(policy, FastPath ? x : absolute(x));
    return FastPath ? log.compute_power(y) : apply_special_cases(log.compute_power(y), x, y);
  }

  // x^(y-1) is computed separately: y x^y / x is wrong if x^y overflows or underflows, or x is 0.
  template <bool ApproximateMath, bool FastPath, class V>
  LANE_FN Values<V, 2> backward(MathPolicy<ApproximateMath, FastPath> policy, V grad_output, V x,
                                V y) const {
    const Logarithm<V, ApproximateMath> log(policy, FastPath ? x : absolute(x));
    V lower_power = log.compute_power_minus_one(y), ln = log.hi * splat<V>(kLn2), dy{};
    if constexpr (!FastPath) {
      lower_power = select((y == 1) | (absolute(x) == 1), splat<V>(1), lower_power);
      lower_power = apply_sign(lower_power, x, y,
                               is_integral(y * splat<V>(0.5)) & (absolute(y) < infinity<V>()));
      ln = select(x < 0, quiet_nan<V>(), ln);
    }
    if (computes_dy) {
      dy = grad_output *
           ((FastPath ? log.compute_power(y) : apply_special_cases(log.compute_power(y), x, y)) *
            ln);
      if constexpr (!FastPath) dy = select((x == 0) & (y >= 0), V{}, dy);
    }
    return {compute_base_gradient(grad_output, y, lower_power), dy};
  }

  template <class V>
  static LANE_FN auto is_integral(V y) {
    return round_to_integer(y) == y;
  }

  // x^y, given 2^(y log2 |x|).
  template <class V>
  static LANE_FN V apply_special_cases(V magnitude, V x, V y) {
    magnitude = select((y == 0) | (absolute(x) == 1), splat<V>(1), magnitude);
    return apply_sign(magnitude, x, y, !is_integral(y * splat<V>(0.5)));
  }

  // A negative base negates an odd power; a finite negative base gives NaN for a fractional y.
  template <class V, class Mask>
  static LANE_FN V apply_sign(V magnitude, V x, V y, Mask is_odd) {
    using U = Unsigned<V>;
    // (-1)^y depends only on y, so a loop that broadcasts y computes it once.
    const V unit =
        select(is_integral(y), select(is_odd, splat<V>(-1), splat<V>(1)), quiet_nan<V>());
    const V real = select((x < 0) & (x > -infinity<V>()), magnitude * absolute(unit), magnitude);
    const U flip = reinterpret<U>(x) & reinterpret<U>(unit) & reinterpret<U>(splat<V>(-0.0));
    return reinterpret<V>(reinterpret<U>(real) ^ flip);
  }
};

// The exponents that a few multiplications, a square root and a division compute within 4 ulp.
constexpr double kSpecializedExponents[] = {-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4};

// TwiceExponent is int or an integral_constant.
template <class TwiceExponent>
struct ScalarExponentPow : Elementwise<1, 0> {
  TwiceExponent twice_exponent;

  template <bool ApproximateMath, bool FastPath, class V>
  LANE_FN V forward(MathPolicy<ApproximateMath, FastPath>, V x) const {
    return compute_power<ApproximateMath>(x, twice_exponent);
  }

  template <bool ApproximateMath, bool FastPath, class V>
  LANE_FN Values<V, 1> backward(MathPolicy<ApproximateMath, FastPath>, V grad_output, V x) const {
    return {compute_base_gradient(grad_output, splat<V>(twice_exponent * 0.5f),
                                  compute_power<ApproximateMath>(x, twice_exponent - 2))};
  }

  template <bool ApproximateMath, class V>
  static LANE_FN V compute_power(V x, int twice_exponent) {
    if (twice_exponent == 4) return x * x;
    int factors = twice_exponent < 0 ? -twice_exponent : twice_exponent;
    if (factors & 1) {
      // Unlike the root, the power is positive at -0 and -inf.
      x = square_root<ApproximateMath>(x == -infinity<V>() ? infinity<V>() : x + 0);
    } else {
      factors >>= 1;
    }
    if (twice_exponent < 0) x = reciprocal<ApproximateMath>(x);
    if (factors == 1) return x;
    if (factors == 0) return splat<V>(1);
    const V square = x * x;
    return factors == 2 ? square : square * (factors == 3 ? x : square);
  }
};

// Square and multiply, in unsigned arithmetic so that overflow wraps.
struct IntegerPow : Elementwise<2, 0b10> {
  static constexpr bool kAnyInputBroadcasts = true;
  static constexpr bool kIntegers = true;

  template <class A, class V>
  LANE_FN V forward(A, V x, V y) const {
    using U = Unsigned<V>;
    // Negative powers are nonzero only for x = 1 and x = -1, where they depend on y's parity.
    U rest = reinterpret<U>(y < 0 ? y & 1 : y), square = reinterpret<U>(x), product = splat<U>(1);
    for (; any(rest != 0); rest >>= 1, square *= square) {
      product = (rest & 1) != 0 ? product * square : product;
    }
    return (y < 0) & (x != 1) & (x != -1) ? V{} : reinterpret<V>(product);
  }
};

}  // namespace paddle_ops
