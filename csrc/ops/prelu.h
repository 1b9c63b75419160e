// x > 0 ? x : alpha * x. Zeros and NaN take the alpha branch.
#pragma once

#include "ops/lanes.h"

namespace paddle_ops {

struct Prelu : Elementwise<2, 0b10> {
  template <class A, class V>
  LANE_FN V forward(A, V x, V alpha) const {
    return x > 0 ? x : alpha * x;
  }

  template <class A, class V>
  LANE_FN Values<V, 2> backward(A, V grad_output, V x, V alpha) const {
    return {x > 0 ? grad_output : alpha * grad_output, x > 0 ? V{} : grad_output * x};
  }
};

struct BiasedPrelu : Elementwise<3, 0b110> {
  template <class A, class V>
  LANE_FN V forward(A policy, V x, V alpha, V bias) const {
    return Prelu{}.forward(policy, x + bias, alpha);
  }

  template <class A, class V>
  LANE_FN Values<V, 3> backward(A policy, V grad_output, V x, V alpha, V bias) const {
    const auto grad_inputs = Prelu{}.backward(policy, grad_output, x + bias, alpha);
    return {grad_inputs.at[0], grad_inputs.at[1], grad_inputs.at[0]};
  }
};

// The slope of an in-place PReLU. Its minimum magnitude keeps x = y / slope for |x| >= about 1e-20.
template <class V>
LANE_FN V clamp_slope(V alpha) {
  const V min_slope = splat<V>(0x1p-60);
  return absolute(alpha) < min_slope ? (alpha < 0 ? -min_slope : min_slope) : alpha;
}

// In-place forward. It stores the branch, which y's sign does not determine for a negative slope.
struct InvertiblePrelu
    : Pass<Operands<PerElement, BroadcastInput, BroadcastInput>, Operands<PerElement, BitMask>> {
  template <class A, class V>
  LANE_FN Values<V, 2> apply(A policy, V x, V alpha, V bias) const {
    return {BiasedPrelu{}.forward(policy, x, clamp_slope(alpha), bias),
            x + bias > 0 ? splat<V>(1) : V{}};
  }
};

// In-place backward: the gradients of x, alpha and the bias, from InvertiblePrelu's two outputs.
struct InvertedPrelu
    : Pass<Operands<PerElement, BroadcastInput, BitMask, PerElement>,
           Operands<PerElement, Reduced<SumAccumulator>, Reduced<SumAccumulator>>> {
  template <class A, class V>
  LANE_FN Values<V, 3> apply(A, V y, V alpha, V positive, V grad_output) const {
    const V x = y * reciprocal<!kIsDouble<V>>(clamp_slope(alpha));
    const V dx = select(positive != 0, grad_output, alpha * grad_output);
    return {dx, select(positive != 0, V{}, grad_output * x), dx};
  }
};

}  // namespace paddle_ops
