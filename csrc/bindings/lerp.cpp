// `number` is the weight if `weight` is None.
#include "ops/lerp.h"

#include "bindings/elementwise.h"
#include "tensors/overlap.h"
#include "tensors/tensor_list_checks.h"

namespace paddle_ops {
namespace {

Tensor lerp_forward(Tensor x, Tensor y, OptionalTensor weight, double number, int64_t dtype) {
  return run_forward(Lerp{}, {x, y, {weight, number}}, dtype_from_code(dtype));
}

void lerp_inplace(Tensor x, Tensor y, OptionalTensor weight, double number) {
  const Argument target(x);
  y = *clone_if_aliased("lerp_", "y", target, y);
  weight = clone_if_aliased("lerp_", "weight", target, weight);
  run_forward(Lerp{}, {target, y, {weight, number}}, target.dtype, x);
}

// Raises lerp_inplace's errors for overlapping or freed memory, without writing.
void lerp_check_no_overlap(Tensor x, Tensor y, OptionalTensor weight) {
  clone_if_aliased("lerp_", "y", x, y), clone_if_aliased("lerp_", "weight", x, weight);
}

// Updates every pair and returns true, or updates none if find_independent_pairs rejects them.
bool lerp_inplace_list(std::vector<Tensor> xs, std::vector<Tensor> ys, OptionalTensor weight,
                       double number) {
  if (xs.empty() || !DeviceContext::supports_device(xs[0])) return false;
  const DeviceContext context(xs[0]);
  auto pairs = find_independent_pairs(context, xs, ys, weight);
  if (!pairs) return false;
  const Array element = weight ? Array{Argument(*weight).data(), get_dtype(*weight)} : Array{};
  // The map loop supports a float32 weight with every data dtype, but other weight dtypes do not.
  if (element.dtype != DType::F32 && !pairs->other_layout_indices.empty()) return false;
  backend::multi_tensor_apply(Lerp{}, pairs->same_layout, {element, number}, context);
  for (const size_t k : pairs->other_layout_indices) lerp_inplace(xs[k], ys[k], weight, number);
  return true;
}

// Only the weight's gradient reads x and y. An omitted x or y has grad_output's shape and dtype.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> lerp_backward(
    Tensor grad_output, OptionalTensor x, OptionalTensor y, OptionalTensor weight, double number,
    int64_t output_mask) {
  const auto make_endpoint = [](const OptionalTensor& tensor) {
    Argument argument(tensor, 0);
    argument.is_placeholder = !tensor;
    return argument;
  };
  PADDLE_OPS_CHECK((x && y) || !has_bit(output_mask, 2), x ? "y" : "x",
                   " is None; expected a tensor if output_mask requests the gradient of weight");
  return std::tuple_cat(run_backward(
      Lerp{}, {make_endpoint(x), make_endpoint(y), {weight, number}, grad_output}, output_mask));
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("lerp_forward", TORCH_BOX(&lerp_forward));
  m.impl("lerp_overwrite", TORCH_BOX(&lerp_inplace));
  m.impl("lerp_require_apart", TORCH_BOX(&lerp_check_no_overlap));
  m.impl("lerp_overwrite_all", TORCH_BOX(&lerp_inplace_list));
  m.impl("lerp_backward", TORCH_BOX(&lerp_backward));
}

}  // namespace paddle_ops
