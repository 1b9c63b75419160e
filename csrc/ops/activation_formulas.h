// The activations other than PReLU and ReLU. At a kink, each takes the derivative that PyTorch's
// does. backward() returns the gradient of z.
#pragma once

#include "ops/logarithm.h"

namespace paddle_ops {

// 2^t. CUDA's float32 result is flushed to 0 if it is subnormal.
template <class V>
LANE_FN V compute_exp2(V t) {
#ifdef __CUDACC__
  if constexpr (!kIsDouble<V>) return hardware_exp2(t);
#endif
  return exp2_product<false>(t, splat<V>(1), [&](V n) INLINED { return t - n; });
}

template <class V>
LANE_FN V compute_sigmoid(V u) {
  return fast_divide(splat<V>(1), 1 + compute_exp2(u * splat<V>(-1 / kLn2)));
}

// Propagates NaN.
template <class V>
LANE_FN V clamp_from_zero(V z, double limit) {
  return select_extremum<false>(select_extremum<true>(z, V{}), splat<V>(limit));
}

struct Relu6 {
  template <class V>
  LANE_FN V forward(V z, V) const {
    return clamp_from_zero(z, 6);
  }

  template <class V>
  LANE_FN V backward(V grad_output, V z, V) const {
    return (z <= 0) | (z >= 6) ? V{} : grad_output;
  }
};

struct Hardswish {
  template <class V>
  LANE_FN V forward(V z, V) const {
    return z * clamp_from_zero((z + 3) * splat<V>(1.0 / 6), 1);
  }

  template <class V>
  LANE_FN V backward(V grad_output, V z, V) const {
    const V slope = z < 3 ? mul_add(z, splat<V>(1.0 / 3), splat<V>(0.5)) : splat<V>(1);
    return z <= -3 ? V{} : grad_output * slope;
  }
};

struct Silu {
  template <class V>
  LANE_FN V forward(V z, V) const {
    return z * compute_sigmoid(z);
  }

  template <class V>
  LANE_FN V backward(V grad_output, V z, V) const {
    const V sigmoid = compute_sigmoid(z);
    return grad_output * sigmoid * mul_add(z, 1 - sigmoid, splat<V>(1));
  }
};

// z (1 + tanh(u / 2)) / 2 = z sigmoid(u), for u = kLinear z + kCubic z^3.
struct TanhGelu {
  static constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;

  template <class V>
  LANE_FN V forward(V z, V) const {
    return z * compute_factor(z);
  }

  template <class V>
  LANE_FN V backward(V grad_output, V z, V) const {
    const V sigmoid = compute_factor(z), slope = evaluate_polynomial(z * z, kLinear, 3 * kCubic);
    return grad_output * mul_add(z * sigmoid * (1 - sigmoid), slope, sigmoid);
  }

 private:
  template <class V>
  static LANE_FN V compute_factor(V z) {
    return compute_sigmoid(z * evaluate_polynomial(z * z, kLinear, kCubic));
  }
};

// z times the normal distribution function.
struct Gelu {
  template <class V>
  LANE_FN V forward(V z, V) const {
    return z * compute_distribution(z, compute_gaussian(z));
  }

  template <class V>
  LANE_FN V backward(V grad_output, V z, V) const {
    const V gaussian = compute_gaussian(z), density = gaussian * splat<V>(0.3989422804014327);
    return grad_output * mul_add(z, density, compute_distribution(z, gaussian));
  }

 private:
  template <class V>
  static LANE_FN V compute_gaussian(V z) {
    return compute_exp2(z * z * splat<V>(-0.5 / kLn2));
  }

  // The tail beyond |z| is exp(-z^2 / 2) t P(2 t - 1), for t = 1 / (1 + |z| / 4). P is a Chebyshev
  // fit, with an absolute error of 1.4e-7 or, in float64, 8e-17.
  template <class V>
  static LANE_FN V compute_distribution(V z, V gaussian) {
    const V t = fast_divide(splat<V>(1), evaluate_polynomial(absolute(z), 1, 0.25));
    const V u = evaluate_polynomial(t, -1, 2);
    V tail = gaussian * t;
    if constexpr (kIsDouble<V>) {
      tail *= evaluate_polynomial(
          u, 0.18882128260393782, 0.1519741604929721, 0.09678435018556888, 0.046630464490000904,
          0.015099143722055777, 0.0018850472393354206, -0.0008699230798584109,
          -0.000407704585817509, 3.333596752023297e-05, 5.777354654622549e-05,
          -4.764604315643522e-07, -8.785454710231863e-06, 1.7708295806143949e-07,
          1.4783979460470218e-06, -1.527703105200234e-07, -2.5319778530329685e-07,
          6.124993669819732e-08, 3.7316953254488135e-08, -1.5374501130872176e-08,
          -3.293308225130058e-09, 1.9209915568664053e-09);
    } else {
      tail *= evaluate_polynomial(u, 0.188821359, 0.151973306, 0.0967798346, 0.0466474363,
                                  0.0151346268, 0.00178638808, -0.000929301291, -0.000213784022);
    }
    return z < 0 ? tail : 1 - tail;
  }
};

// z > 0 ? z : alpha (exp(z) - 1)
struct Elu {
  template <class V>
  LANE_FN V forward(V z, V alpha) const {
    const V power = compute_exp2(z * splat<V>(1 / kLn2));
    // Near 0 the subtraction would cancel.
    const V series = z * sum_series<2, kIsDouble<V> ? 12 : 6>(z);
    return select(z > 0, z, alpha * select(z > splat<V>(-0.25), series, power - 1));
  }

  template <class V>
  LANE_FN V backward(V grad_output, V z, V alpha) const {
    return grad_output * select(z <= 0, alpha * compute_exp2(z * splat<V>(1 / kLn2)), splat<V>(1));
  }

 private:
  // The sum of z^(n - N + 1) / n!, for n from N - 1 to Last.
  template <int N, int Last, int64_t Factorial = 1, class V>
  static LANE_FN V sum_series(V z) {
    const V coefficient = splat<V>(1.0 / Factorial);
    if constexpr (N > Last)
      return coefficient;
    else
      return mul_add(sum_series<N + 1, Last, Factorial * N>(z), z, coefficient);
  }
};

}  // namespace paddle_ops
