// Interpolates from the nearer endpoint, so that w = 0 gives x and w = 1 gives y exactly.
#pragma once

#include "ops/lanes.h"

namespace paddle_ops {

struct Lerp : Elementwise<3, 0b100> {
  static constexpr bool kAnyInputBroadcasts = true;

  template <class A, class V>
  LANE_FN V forward(A, V x, V y, V w) const {
    const V difference = y - x;
    const auto is_near_x = absolute(w) < splat<V>(0.5);
    const V result = mul_add(is_near_x ? w : w - 1, difference, is_near_x ? x : y);
    const auto is_finite = absolute(difference) < infinity<V>();
    if (all(is_finite)) return result;
    const V weighted = (w == 1 ? V{} : (1 - w) * x) + (w == 0 ? V{} : w * y);
    return is_finite ? result : weighted;
  }

  template <class A, class V>
  LANE_FN Values<V, 3> backward(A, V grad_output, V x, V y, V w) const {
    return {grad_output * (1 - w), grad_output * w, grad_output * (y - x)};
  }
};

}  // namespace paddle_ops
