// Logarithm<V, ApproximateMath>(policy, a).compute_power(y) is a^y for a >= 0, computed as 2^(y
// log2 a). The forward value and both gradients share one logarithm. With FastPath, a is normal and
// finite. 0 * inf in the exponent gives NaN, which the caller replaces.
//
// Coefficients are least-squares fits on Chebyshev nodes, rounded one at a time.
#pragma once

#include "ops/lanes.h"

namespace paddle_ops {

constexpr double kLn2 = 0.6931471805599453;
constexpr double kSqrtHalf = 0.7071067811865476;

// a = mantissa * 2^exponent, with the mantissa in [sqrt(1/2), sqrt(2)). For 0, inf and NaN the
// exponent is -inf, inf and NaN.
template <class V>
struct FloatComponents {
  V mantissa, exponent;

  template <bool ApproximateMath, bool FastPath>
  LANE_FN FloatComponents(MathPolicy<ApproximateMath, FastPath>, V a) {
    using U = Unsigned<V>;
    constexpr int kShift = kMantissaBits<V>;
    constexpr Element<U> kOne = Element<U>{1} << kShift;
    const V unit = splat<V>(kOne);
    V normal = a, origin = unit + splat<V>(kExponentBias<V>);
    if constexpr (!FastPath) {
      normal = select(a < min_normal<V>(), a * unit, a);
      origin = select(a < min_normal<V>(), origin + splat<V>(kShift), origin);
    }
    const U lowest = reinterpret<U>(splat<V>(kSqrtHalf));
    const U bits = reinterpret<U>(normal) + (reinterpret<U>(splat<V>(1)) - lowest);
    mantissa = reinterpret<V>((bits & (kOne - 1)) + lowest);
    // An integer in the low bits of 2^kShift converts to float by one subtraction.
    exponent = reinterpret<V>((bits >> kShift) | reinterpret<U>(unit)) - origin;
    if constexpr (!FastPath)
      exponent = select(a == 0, -infinity<V>(), select(a < infinity<V>(), exponent, a));
  }
};

// 2^f for |f| <= 1/2.
template <bool ApproximateMath, class V>
LANE_FN V exp2_reduced(V f) {
  if constexpr (kIsDouble<V>) {
    return evaluate_polynomial(f, 1, kLn2, 0.24022650695910133, 0.055504108664822256,
                               0.009618129107593482, 0.001333355814638268, 0.00015403530457798738,
                               1.5252733803515011e-05, 1.3215434978831274e-06,
                               1.0178087584512348e-07, 7.073830649377912e-09,
                               4.449838733880283e-10);
  } else if constexpr (ApproximateMath) {
    return evaluate_polynomial(f, 1, 0.69312197, 0.240237191, 0.0559170842, 0.00960039999);
  } else {
    return evaluate_polynomial(f, 1, 0.693147182, 0.240226448, 0.0555035882, 0.00961883646,
                               0.0013391308, 0.00015240116);
  }
}

// 2^(y * log), where fraction(n) returns y * log - n in higher precision than the product.
template <bool ApproximateMath, class V, class Fraction>
LANE_FN V exp2_product(V y, V log, Fraction fraction) {
#ifdef __AVX512F__
  const V n = round_to_integer(y * log);
  return scale_by_power_of_two(exp2_reduced<ApproximateMath>(clamp_to_unit_range(fraction(n))), n);
#else
  using U = Unsigned<V>;
  constexpr int kShift = kMantissaBits<V>;
  const V t = y * log, limit = splat<V>(2 * kExponentBias<V> - 4);
  const auto is_out_of_range = absolute(t) > limit;
  // Adding this rounds t to an integer and leaves that integer in the low bits.
  const V rounder = splat<V>(uint64_t{3} << (kShift - 1));
  const V rounded = (is_out_of_range ? (t < 0 ? -limit : limit) : t) + rounder;
  const V f = is_out_of_range ? V{} : fraction(rounded - rounder);
  const V p = exp2_reduced<ApproximateMath>(f);
  // Two normal factors reach overflow and the subnormals with a single rounding.
  const U n = reinterpret<U>(rounded), half = n >> 1, one = reinterpret<U>(splat<V>(1));
  return p * reinterpret<V>((half << kShift) + one) * reinterpret<V>(((n - half) << kShift) + one);
#endif
}

#ifdef __CUDACC__
// The hardware computes 2^f for a small f, and the factor 2^(n/2) exactly for an even n. The factor
// handles overflow, underflow and NaN without special cases.
template <bool ApproximateMath, class Fraction>
LANE_FN float exp2_product(float y, float log, Fraction fraction) {
  const float n = fused_multiply_add(y, log, 0x3p23f) - 0x3p23f, factor = hardware_exp2(0.5f * n);
  return hardware_exp2(fminf(fmaxf(fraction(n), -2), 2)) * factor * factor;
}
#endif

template <class V, bool ApproximateMath>
struct Logarithm;

// log2 a = hi + lo. An error e in y log2 a is a relative error 0.69 e in the power, and y log2 a
// reaches 149 (1074 in float64), so the logarithm needs 8 (11) bits more than its type has.
template <class V>
struct Logarithm<V, false> {
  V hi, lo;

  // log2 m = c (s + s^3/3 + s^5/5 + ...), with s = (m - 1) / (m + 1) and c = 2 / ln 2.
  template <bool ApproximateMath, bool FastPath>
  LANE_FN Logarithm(MathPolicy<ApproximateMath, FastPath> policy, V a) {
    constexpr double kC = 2.8853900817779268;
    const FloatComponents<V> decomposed(policy, a);
    const V f = decomposed.mantissa - 1;
    const V s = fast_divide(f, decomposed.mantissa + 1), z = s * s, cube = z * s;
    // The division's rounding error is residual / (m + 1) = residual (1 - s) / 2, and the series'
    // derivative is c (1 + z + z^2 + ...).
    const V residual = fused_multiply_add(-s, f, fused_multiply_add(s, splat<V>(-2), f));
    const V slope = fused_multiply_add(s, splat<V>(-kC / 2), splat<V>(kC / 2));
    hi = decomposed.exponent;
    lo = fused_multiply_add(
        residual, fused_multiply_add(slope, kIsDouble<V> ? fused_multiply_add(z, z, z) : z, slope),
        s * splat<V>(kIsDouble<V> ? 4.0710547481862066e-17 : 3.851925982253235e-08));
    add_product(s, splat<V>(kC));
    if constexpr (kIsDouble<V>) {
      const V third = splat<V>(0.9617966939259756);
      const V cube_error =
          fused_multiply_add(fused_multiply_add(s, s, -z), s, fused_multiply_add(z, s, -cube));
      lo = fused_multiply_add(cube_error, third,
                              fused_multiply_add(cube, splat<V>(5.0577616648125907e-17), lo));
      add_product(cube, third);
      add_product(cube * z,
                  evaluate_polynomial(z, 0.577078016355585, 0.4121985831114025, 0.3205988979013258,
                                      0.26230819985999865, 0.2219521986889774, 0.1924037726082296,
                                      0.16840672362421522, 0.17315681138840266));
    } else {
      add_product(cube, evaluate_polynomial(z, 0.961796701, 0.577079058, 0.4119066, 0.336922884));
    }
  }

  // Adds a * b, which is smaller than hi unless hi is 0, and keeps the rounding error in lo.
  LANE_FN void add_product(V a, V b) {
    const V sum = fused_multiply_add(a, b, hi);
    lo += fused_multiply_add(a, b, hi - sum);
    hi = sum;
  }

  LANE_FN V compute_power(V y) const {
    return exp2_product<false>(
        y, hi, [&](V n) { return fused_multiply_add(y, lo, fused_multiply_add(y, hi, -n)); });
  }

  LANE_FN V compute_power_minus_one(V y) const {
    const V y_minus_one = y - 1, rounding_error = y - (y_minus_one + 1);
    return exp2_product<false>(y_minus_one, hi, [&](V n) {
      return fused_multiply_add(
          rounding_error, hi,
          fused_multiply_add(y_minus_one, lo, fused_multiply_add(y_minus_one, hi, -n)));
    });
  }
};

// Accurate to about 17 bits, also near a = 1, which suffices for half types.
template <class V>
struct Logarithm<V, true> {
  V hi;

#ifdef __CUDACC__
  // The hardware logarithm has an absolute error, so a short series replaces it near 1.
  template <bool ApproximateMath, bool FastPath>
  LANE_FN Logarithm(MathPolicy<ApproximateMath, FastPath> policy, V a) {
    const V f = a - 1;
    const V series = f * evaluate_polynomial(f, 1 / kLn2, -0.5 / kLn2, 1 / (3 * kLn2));
    hi = select(absolute(f) < 0x1p-5f, series, FastPath ? hardware_log2(a) : __log2f(a));
  }

  LANE_FN V compute_power(V y) const {
    const V root = hardware_exp2(0.5f * y * hi);  // the square reaches the subnormals
    return root * root;
  }
#else
  template <bool ApproximateMath, bool FastPath>
  LANE_FN Logarithm(MathPolicy<ApproximateMath, FastPath> policy, V a) {
    const FloatComponents<V> decomposed(policy, a);
    const V f = decomposed.mantissa - 1;
    hi = mul_add(f,
                 evaluate_polynomial(f, 1.44269657, -0.72135967, 0.480609298, -0.35954681,
                                     0.296202838, -0.267769635, 0.167619377),
                 decomposed.exponent);
  }

  LANE_FN V compute_power(V y) const {
    return exp2_product<true>(y, hi, [&](V n) { return mul_add(y, hi, -n); });
  }
#endif

  LANE_FN V compute_power_minus_one(V y) const { return compute_power(y - 1); }
};

}  // namespace paddle_ops
