// An accumulator reduces the terms that a pass returns for many elements. Its state has kWidth
// values.
//   identity<V>()                     the state for zero terms
//   reduce(state, term, term_count)   adds a term to a state of `term_count` (a scalar) terms
//   combine(a, b)                     merges two states
//   project(state)                    computes the result
// V is a vector or a scalar. The loops choose the order, may combine identity states, and finalize
// in float64. combine() receives no counts, so a state that needs a count must store it.
#pragma once

#include <tuple>

#include "core/values.h"

namespace paddle_ops {

struct SumAccumulator {
  static constexpr int kWidth = 1;

  template <class V>
  static LANE_FN Values<V, 1> identity() {
    return {};
  }

  template <class V, class Count>
  static LANE_FN Values<V, 1> reduce(Values<V, 1> sum, V term, Count /*term_count*/) {
    return {sum.at[0] + term};
  }

  template <class V>
  static LANE_FN Values<V, 1> combine(Values<V, 1> a, Values<V, 1> b) {
    return {a.at[0] + b.at[0]};
  }

  template <class V>
  static LANE_FN V project(Values<V, 1> sum) {
    return sum.at[0];
  }
};

// The role of an output that has one value for each index along the layout's non-reduced axes.
template <class A>
struct Reduced {
  using Accumulator = A;
};

template <class Role>
constexpr int kStateWidth = 0;

template <class Accumulator>
constexpr int kStateWidth<Reduced<Accumulator>> = Accumulator::kWidth;

// The values of a joint state that belong to output `Output`, starting at index `First`.
template <class A, int Output, int First>
struct StateField : A {
  static constexpr int kOutput = Output;

  template <class V, int N>
  static LANE_FN Values<V, A::kWidth> get(const Values<V, N>& joint) {
    return generate<A::kWidth>([&](auto k) INLINED { return joint.at[First + k]; });
  }

  template <class V, int N>
  static LANE_FN void set(Values<V, N>& joint, const Values<V, A::kWidth>& field) {
    static_for<A::kWidth>([&](auto k) INLINED { joint.at[First + k] = field.at[k]; });
  }
};

// Concatenates the accumulators of a pass's outputs, so that a loop carries a single state.
template <class... Out>
struct JointAccumulator {
  static constexpr int kWidth = (kStateWidth<Out> + ...), kOutputs = sizeof...(Out);

  template <class V>
  using State = Values<V, kWidth ? kWidth : 1>;

  // Calls body(StateField) for each reduced output.
  template <int Output = 0, int First = 0, class Body>
  static LANE_FN void for_each_field(Body body) {
    if constexpr (Output < kOutputs) {
      using Role = std::tuple_element_t<Output, std::tuple<Out...>>;
      if constexpr (kStateWidth<Role> > 0)
        body(StateField<typename Role::Accumulator, Output, First>{});
      for_each_field<Output + 1, First + kStateWidth<Role>>(body);
    }
  }

  template <class V>
  static LANE_FN State<V> identity() {
    State<V> state{};
    for_each_field([&](auto field) INLINED { field.set(state, field.template identity<V>()); });
    return state;
  }

  template <class V, class Count>
  static LANE_FN State<V> reduce(State<V> state, const Values<V, kOutputs>& terms,
                                 Count term_count) {
    for_each_field([&](auto field) INLINED {
      field.set(state, field.reduce(field.get(state), terms.at[field.kOutput], term_count));
    });
    return state;
  }

  template <class V>
  static LANE_FN State<V> combine(State<V> a, const State<V>& b) {
    for_each_field([&](auto field)
                       INLINED { field.set(a, field.combine(field.get(a), field.get(b))); });
    return a;
  }
};

}  // namespace paddle_ops
