// Small arrays that stay in registers, and loops that are unrolled at compile time.
#pragma once

#include <utility>

#include "core/types.h"

namespace paddle_ops {

template <class V, int N>
struct Values {
  V at[N];
};

// Calls body(index) with 0..N-1 as compile-time constants.
template <int N, class Body>
LANE_FN void static_for(Body&& body) {
  if constexpr (N > 0) {
    static_for<N - 1>(body);
    body(std::integral_constant<int, N - 1>{});
  }
}

// The values make(0) to make(N-1).
template <int N, class Make>
LANE_FN auto generate(Make make) {
  Values<decltype(make(std::integral_constant<int, 0>{})), N> values;
  static_for<N>([&](auto k) INLINED { values.at[k] = make(k); });
  return values;
}

// Reads N scalars that are `plane_stride` elements apart.
template <class To, int N, class From>
LANE_FN Values<To, N> read_planes(const From* first, int64_t plane_stride) {
  return generate<N>([&](auto k) INLINED { return static_cast<To>(first[k * plane_stride]); });
}

template <class To, class From, int N>
LANE_FN void write_planes(To* first, int64_t plane_stride, const Values<From, N>& values) {
  static_for<N>([&](auto k) INLINED { first[k * plane_stride] = static_cast<To>(values.at[k]); });
}

}  // namespace paddle_ops
