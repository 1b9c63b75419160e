// An accumulator's states, in vectors and in arrays.
#pragma once

#include "cpu/map/routines.h"

namespace paddle_ops::cpu {

template <class R, class V, class A>
LANE_FN Values<V, R::kWidth> load_states(const A* first, int64_t plane_stride,
                                         int lanes = kLanes<V>) {
  return generate<R::kWidth>([&](auto k)
                                 INLINED { return load<V>(first + k * plane_stride, lanes); });
}

template <class A, class V, int N>
LANE_FN void store_states(A* first, int64_t plane_stride, const Values<V, N>& states, int lanes) {
  static_for<N>([&](auto k) INLINED { store(first + k * plane_stride, states.at[k], lanes); });
}

// Returns the first `lanes` lanes of a and the remaining lanes of b.
template <class V, int N>
LANE_FN Values<V, N> blend_lanes(int lanes, const Values<V, N>& a, const Values<V, N>& b) {
  if (lanes == kLanes<V>) return a;
  return generate<N>([&](auto k)
                         INLINED { return get_lane_indices<V>() < lanes ? a.at[k] : b.at[k]; });
}

template <class R, class V, int N>
LANE_FN Values<double, N> combine_lanes(Values<V, N> states) {
  for (int lanes = kLanes<V>; lanes > 1; lanes /= 2) {
    const auto alternate = [&]<int Parity>() INLINED {
      return generate<N>(
          [&](auto k) INLINED { return deinterleave_lanes<Parity>(states.at[k], states.at[k]); });
    };
    states = R::combine(alternate.template operator()<0>(), alternate.template operator()<1>());
  }
  return generate<N>([&](auto k) INLINED { return double{states.at[k][0]}; });
}

template <class R, class A>
void clear_states(A* states, int64_t plane_stride, int64_t count) {
  const auto identity = R::template identity<A>();
  for (int k = 0; k < R::kWidth; ++k) std::fill_n(states + k * plane_stride, count, identity.at[k]);
}

template <class R, class A>
void gather_states(A* states, int64_t plane_stride, int64_t rows_per_merged_row, int64_t segments,
                   int64_t inner) {
  using V = Vector<A>;
  const int64_t width = segments * inner;
  for (int64_t copies = rows_per_merged_row; copies > 1; copies -= copies / 2) {
    const A* const upper = states + (copies - copies / 2) * width;
    for_each_vector<V>(copies / 2 * width, [&](int64_t at, int lanes) INLINED {
      const auto both = R::combine(load_states<R, V>(states + at, plane_stride),
                                   load_states<R, V>(upper + at, plane_stride));
      store_states(states + at, plane_stride, both, lanes);
    });
  }
  if (inner == 1) return;
  for (int64_t segment = 0; segment < segments; ++segment) {
    const auto identity = R::template identity<V>();
    auto state = identity;
    for_each_vector<V>(inner, [&](int64_t at, int lanes) INLINED {
      const auto columns = load_states<R, V>(states + segment * inner + at, plane_stride);
      state = R::combine(state, blend_lanes(lanes, columns, identity));
    });
    write_planes(states + segment, plane_stride, combine_lanes<R>(state));
  }
}

template <class R, class A>
void project_states(A* states, int64_t plane_stride, int64_t count) {
  for (int64_t at = 0; at < count; ++at) {
    const auto state = read_planes<A, R::kWidth>(states + at, plane_stride);
    int k = 0;
    R::for_each_field([&](auto field) INLINED {
      states[at + plane_stride * k++] = field.project(field.get(state));
    });
  }
}

template <class R, class A>
constexpr StateRoutines<A> make_state_routines() {
  if constexpr (R::kWidth == 0)
    return {};
  else
    return {R::kWidth, clear_states<R, A>, clear_states<R, double>, gather_states<R, A>,
            project_states<R, A>};
}

}  // namespace paddle_ops::cpu
