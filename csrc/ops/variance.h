// An accumulator of the mean and the biased variance: Welford's update, and Chan's merge.
#pragma once

#include "ops/lanes.h"

namespace paddle_ops {

// The mean is a pivot plus an offset. In one float its roundings would add up over a lane's terms,
// which shows where the mean is large beside the deviation. A lane's pivot is its own first term,
// and a merge moves it to the mean, so an outlier is never the pivot of many.
struct Variance {
  enum { kCount, kPivot, kOffset, kSquares, kWidth };

  template <class V>
  using State = Values<V, kWidth>;

  template <class V>
  static LANE_FN State<V> identity() {
    return {};
  }

  template <class V, class Count>
  static LANE_FN State<V> reduce(State<V> state, V term, Count term_count) {
    const V pivot = term_count == 0 ? term : state.at[kPivot];
    const V shifted = term - pivot, deviation = shifted - state.at[kOffset];
    const V offset =
        mul_add(deviation, splat<V>(fast_divide(Count{1}, term_count + 1)), state.at[kOffset]);
    return {splat<V>(term_count + 1), pivot, offset,
            mul_add(deviation, shifted - offset, state.at[kSquares])};
  }

  template <class V>
  static LANE_FN State<V> combine(State<V> a, State<V> b) {
    const V count = a.at[kCount] + b.at[kCount];
    const V pivot = a.at[kCount] > 0 ? a.at[kPivot] : b.at[kPivot];
    const V difference = (b.at[kPivot] - pivot) + (b.at[kOffset] - a.at[kOffset]);
    const V step = difference * fast_divide(b.at[kCount], count > 0 ? count : count + 1);
    const V offset = a.at[kOffset] + step, mean = pivot + offset;
    return {count, mean, offset - (mean - pivot),
            a.at[kSquares] + b.at[kSquares] + (step * a.at[kCount]) * difference};
  }

  template <class V>
  static LANE_FN V project(State<V> state) {
    return state.at[kSquares] / state.at[kCount];
  }

  // The sums of the terms' distances from `origin`, and of their squares.
  template <class V>
  static LANE_FN Values<V, 2> compute_power_sums(State<V> state, V origin) {
    const V distance = (state.at[kPivot] - origin) + state.at[kOffset],
            sum = state.at[kCount] * distance;
    return {sum, state.at[kSquares] + sum * distance};
  }
};

}  // namespace paddle_ops
