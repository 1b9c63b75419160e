// The row reductions, shared by the CPU, CUDA and the XPU shim. A loop starts from identity(),
// combines in a backend-specific order, and passes the result to finalize().
#pragma once

#include "ops/lanes.h"

namespace paddle_ops {

struct Sum {
  static constexpr bool kIntegers = true;

  template <class T>
  using Accumulator = std::conditional_t<std::is_integral_v<T>, int64_t, Compute<T>>;

  template <class V>
  static LANE_FN V identity() {
    return V{};
  }

  template <class V>
  static LANE_FN V combine(V a, V b) {
    if constexpr (std::is_integral_v<Element<V>>) {  // unsigned, so that overflow wraps
      return reinterpret<V>(reinterpret<Unsigned<V>>(a) + reinterpret<Unsigned<V>>(b));
    } else {
      return a + b;
    }
  }

  template <class V>
  static LANE_FN V finalize(V total, int /*length*/) {
    return total;
  }
};

struct Mean : Sum {
  static constexpr bool kIntegers = false;

  template <class V>
  static LANE_FN V finalize(V total, int length) {
    return total / splat<V>(length);
  }
};

template <bool IsMax>
struct Extremum {
  static constexpr bool kIntegers = true;

  template <class T>
  using Accumulator = Compute<T>;

  template <class V>
  static LANE_FN V identity() {
    using Limits = std::numeric_limits<Element<V>>;
    if constexpr (Limits::has_infinity) {
      return IsMax ? -infinity<V>() : infinity<V>();
    } else {
      return splat<V>(IsMax ? Limits::min() : Limits::max());
    }
  }

  template <class V>
  static LANE_FN V combine(V a, V b) {
    return select_extremum<IsMax>(a, b);
  }

  template <class V>
  static LANE_FN V finalize(V extremum, int /*length*/) {
    return extremum;
  }
};

using Max = Extremum<true>;
using Min = Extremum<false>;

// Reduces rows of length 1 as a map: a sum starts at +0, and adding -0 is the identity.
struct SingleElementRows : Pass<Operands<PerElement>, Operands<PerElement>> {
  bool is_sum;

  template <class A, class V>
  LANE_FN Values<V, 1> apply(A, V x) const {
    return {x + splat<V>(is_sum ? 0.0f : -0.0f)};
  }
};

// Gradients: dx = compute_weight(x, out) * compute_row_gradient(grad_output, weight sum, length).

// Sum and mean give every element weight 1, so the loops never read x.
struct UniformGradient {
  static constexpr bool kReadsRows = false;
  bool is_mean;

  template <class V>
  LANE_FN V compute_weight(V /*x*/, V /*out*/) const {
    return splat<V>(1);
  }

  template <class V>
  LANE_FN V compute_row_gradient(V grad_output, V /*weights*/, int length) const {
    return is_mean ? Mean::finalize(grad_output, length) : grad_output;
  }
};

// As in torch.amax, a row whose result is NaN has no tie, and its gradient is NaN throughout.
struct TieGradient {
  static constexpr bool kReadsRows = true;

  template <class V>
  LANE_FN V compute_weight(V x, V out) const {
    return x == out ? splat<V>(1) : V{};
  }

  template <class V>
  LANE_FN V compute_row_gradient(V grad_output, V ties, int /*length*/) const {
    return grad_output / ties;
  }
};

}  // namespace paddle_ops
