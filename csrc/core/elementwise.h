// Adapts an elementwise functor to a forward and a backward pass. The functor defines
//   forward(policy, inputs...)                 -> V
//   backward(policy, grad_output, inputs...)   -> Values<V, kInputs>
#pragma once

#include "core/pass.h"

namespace paddle_ops {

template <int Inputs, unsigned Parameters>
struct Elementwise {
  static constexpr int kInputs = Inputs;
  static constexpr unsigned kParameterSlots = Parameters;  // usually broadcast
  static constexpr bool kAnyInputBroadcasts = false;       // other inputs may be broadcast too
  static constexpr bool kIntegers = false, kHasFastPath = false;  // see Pass
};

// Role for each set bit of Mask and PerElement for the others, followed by More.
template <unsigned Mask, class Role, class... More, int... K>
Operands<std::conditional_t<has_bit(Mask, K), Role, PerElement>..., More...> select_roles(
    std::integer_sequence<int, K...>);

template <class F, unsigned Mask, class Role, class... More>
using ForEachInput =
    decltype(select_roles<Mask, Role, More...>(std::make_integer_sequence<int, F::kInputs>{}));

template <class F, class Inputs, class Outputs>
struct Adapter : Pass<Inputs, Outputs> {
  static constexpr bool kIntegers = F::kIntegers, kHasFastPath = F::kHasFastPath;
  F functor;

  template <class V, class... Rest>
  static LANE_FN auto is_fast_path_input(V first, Rest... rest) {
    const V in[] = {first, rest...};
    return are_fast_path_inputs<F>(in);
  }
};

template <class F, unsigned BroadcastSlots>
struct Forward : Adapter<F, ForEachInput<F, BroadcastSlots, BroadcastInput>, Operands<PerElement>> {
  template <class A, class V, class... Rest>
  LANE_FN Values<V, 1> apply(A policy, V first, Rest... rest) const {
    return {this->functor.forward(policy, first, rest...)};
  }
};

// grad_output is the last input; output k is the gradient of input k.
template <class F, unsigned BroadcastSlots>
struct Backward : Adapter<F, ForEachInput<F, BroadcastSlots, BroadcastInput, PerElement>,
                          ForEachInput<F, BroadcastSlots, Reduced<SumAccumulator>>> {
  template <class A, class V, class... Rest>
  LANE_FN Values<V, F::kInputs> apply(A policy, V first, Rest... rest) const {
    const V in[] = {first, rest...};
    return unpack<(1u << F::kInputs) - 1>(in, [&](auto... inputs) INLINED {
      return this->functor.backward(policy, in[F::kInputs], inputs...);
    });
  }
};

}  // namespace paddle_ops
