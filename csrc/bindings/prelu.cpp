// `axis` and `bias_axis` are the axes of x that align with the first axes of alpha and bias.
#include "ops/prelu.h"

#include "bindings/elementwise.h"
#include "tensors/overlap.h"

namespace paddle_ops {
namespace {

constexpr double kNoBias = -0.0;  // x + -0 is x for every x

Tensor run_prelu(const Argument& x, const Argument& alpha, const Argument& bias,
                 OptionalTensor out = {}) {
  return bias.tensor ? run_forward(BiasedPrelu{}, {x, alpha, bias}, x.dtype, out)
                     : run_forward(Prelu{}, {x, alpha}, x.dtype, out);
}

Tensor prelu_forward(Tensor x, Tensor alpha, int64_t axis, OptionalTensor bias, int64_t bias_axis) {
  return run_prelu(x, {alpha, axis}, {bias, kNoBias, bias_axis});
}

// Mutates x. If `invertible` is set, returns the bit mask that prelu_backward needs instead of x.
OptionalTensor prelu_inplace(Tensor x, Tensor alpha, int64_t axis, OptionalTensor bias,
                             int64_t bias_axis, bool invertible) {
  const Argument target(x);
  alpha = *clone_if_aliased("prelu", "alpha", target, alpha);
  bias = clone_if_aliased("prelu", "bias", target, bias);
  const Argument inputs[] = {target, {alpha, axis}, {bias, kNoBias, bias_axis}};
  if (!invertible) {
    run_prelu(inputs[0], inputs[1], inputs[2], x);
    return {};
  }
  const MapCall call(inputs, target.dtype, false);
  call.check_result_shape("x", target);
  return run_pass(call, InvertiblePrelu{}, {Output::into(x), Output::result()})[1];
}

// If `mask` is given, x is prelu_inplace's output, in the same memory order.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> prelu_backward(
    Tensor grad_output, Tensor x, Tensor alpha, int64_t axis, OptionalTensor bias,
    int64_t bias_axis, OptionalTensor mask, int64_t output_mask) {
  const Argument slope(alpha, axis), bias_argument(bias, kNoBias, bias_axis);
  if (mask) {
    const Argument inputs[] = {x, slope, *mask, grad_output};
    const MapCall call(inputs, inputs[3].dtype, false);
    call.check_result_shape("x", inputs[0]);
    call.check_result_shape("grad_output", inputs[3]);
    return std::tuple_cat(run_pass(call, InvertedPrelu{},
                                   {Output::like(inputs[0], has_bit(output_mask, 0)),
                                    Output::like(slope, has_bit(output_mask, 1)),
                                    Output::like(bias_argument, bias && has_bit(output_mask, 2))}));
  }
  if (bias)
    return std::tuple_cat(
        run_backward(BiasedPrelu{}, {x, slope, bias_argument, grad_output}, output_mask));
  const auto grad_inputs = run_backward(Prelu{}, {x, slope, grad_output}, output_mask);
  return {grad_inputs[0], grad_inputs[1], {}};
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("prelu_forward", TORCH_BOX(&prelu_forward));
  m.impl("prelu_overwrite", TORCH_BOX(&prelu_inplace));
  m.impl("prelu_backward", TORCH_BOX(&prelu_backward));
}

}  // namespace paddle_ops
