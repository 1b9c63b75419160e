// An op and a pass that use only the API in docs/kernels.md. test_custom_op_example.py runs them.
#include "bindings/elementwise.h"
#include "ops/lanes.h"

namespace paddle_ops {

// A piecewise linear function with its breakpoint at (threshold, 0).
struct Hinge : Elementwise<4, 0b1110> {
  template <class A, class V>
  LANE_FN V forward(A, V x, V threshold, V left_slope, V right_slope) const {
    return (x - threshold) * (x > threshold ? right_slope : left_slope);
  }

  template <class A, class V>
  LANE_FN Values<V, 4> backward(A, V grad_output, V x, V threshold, V left_slope,
                                V right_slope) const {
    const V dx = grad_output * (x > threshold ? right_slope : left_slope),
            dslope = grad_output * (x - threshold), zero = splat<V>(0);
    return {dx, -dx, x > threshold ? zero : dslope, x > threshold ? dslope : zero};
  }
};

Tensor hinge_forward(Tensor x, Tensor threshold, Tensor left_slope, Tensor right_slope) {
  return run_forward(Hinge{}, {x, threshold, left_slope, right_slope}, get_dtype(x));
}

auto hinge_backward(Tensor grad_output, Tensor x, Tensor threshold, Tensor left_slope,
                    Tensor right_slope, int64_t output_mask) {
  return std::tuple_cat(
      run_backward(Hinge{}, {x, threshold, left_slope, right_slope, grad_output}, output_mask));
}

// The largest term minus the smallest. Its state is {smallest, largest}.
struct Range {
  static constexpr int kWidth = 2;

  template <class V>
  static LANE_FN Values<V, 2> identity() {
    return {infinity<V>(), -infinity<V>()};
  }

  template <class V, class Count>
  static LANE_FN Values<V, 2> reduce(Values<V, 2> bounds, V term, Count /*term_count*/) {
    return combine(bounds, Values<V, 2>{term, term});
  }

  template <class V>
  static LANE_FN Values<V, 2> combine(Values<V, 2> a, Values<V, 2> b) {
    return {b.at[0] < a.at[0] ? b.at[0] : a.at[0], b.at[1] > a.at[1] ? b.at[1] : a.at[1]};
  }

  template <class V>
  static LANE_FN V project(Values<V, 2> bounds) {
    return bounds.at[1] - bounds.at[0];
  }
};

struct ScaledRange : Pass<Operands<PerElement, BroadcastInput>, Operands<Reduced<Range>>> {
  template <class A, class V>
  LANE_FN Values<V, 1> apply(A, V x, V scale) const {
    return {x * scale};
  }
};

// The result has the shape and dtype of `prototype`.
auto scaled_range(Tensor x, Tensor scale, Tensor prototype) {
  const Argument inputs[] = {x, scale};
  const MapCall call(inputs, get_dtype(x), /*integers=*/false);
  return std::tuple_cat(run_pass(call, ScaledRange{}, {Output::like(prototype, true)}));
}

PADDLE_OPS_KERNELS(m) {
  m.impl("hinge_forward", TORCH_BOX(&hinge_forward));
  m.impl("hinge_backward", TORCH_BOX(&hinge_backward));
  m.impl("scaled_range", TORCH_BOX(&scaled_range));
}

}  // namespace paddle_ops
