#include "tensors/map_call.h"

#include <torch/csrc/stable/ops.h>

#include "core/pattern.h"

namespace paddle_ops {
namespace {

Operand make_constant(const Argument& number, DType compute_dtype) {
  if (is_integer(compute_dtype))
    return {nullptr, compute_dtype, static_cast<uint64_t>(number.integer)};
  return Operand::from_number(number.real, compute_dtype);
}

const Tensor& get_first_tensor(std::span<const Argument> inputs) {
  return *std::ranges::find_if(inputs, [](const Argument& input) { return input.tensor; })->tensor;
}

}  // namespace

MapCall::MapCall(std::span<const Argument> inputs, DType result, bool integers)
    : context(get_first_tensor(inputs)),
      shape(inputs),
      compute_dtype(get_compute_dtype(result)),
      inputs_(inputs),
      result_(result) {
  PADDLE_OPS_CHECK(result != DType::Bit && is_integer(result) == integers, "the result has dtype ",
                   result, "; expected ", integers ? "int32 or int64" : "a floating-point dtype");
  for (const Argument& input : inputs) {
    if (!input.tensor) continue;
    context.check_same_device(*input.tensor);
    PADDLE_OPS_CHECK(input.dtype == DType::Bit || can_convert(input.dtype, compute_dtype), "input ",
                     &input - inputs.data(), " has dtype ", input.dtype,
                     "; expected a dtype that converts to the compute dtype ", compute_dtype);
  }
}

void MapCall::check_result_shape(const char* name, const Argument& argument) const {
  PADDLE_OPS_CHECK(std::ranges::equal(argument.sizes, shape.sizes()), name, " has shape ",
                   argument.sizes, "; expected the result's shape ", shape.sizes());
}

Layout MapCall::make_layout(Roles roles, std::span<Output> outputs) const {
  Layout layout = shape.make_layout();
  bind_inputs(layout, roles);
  for (int k = 0; k < roles.outputs; ++k) {
    if (has_bit(roles.reduced, roles.inputs + k))
      shape.mark_non_reduced_axes(layout, *outputs[k].prototype);
  }
  fit_to_pattern(layout);
  for (int k = 0; k < roles.outputs; ++k) {
    if (outputs[k].is_requested) bind_output(layout, roles, roles.inputs + k, outputs[k]);
  }
  return layout;
}

void MapCall::bind_inputs(Layout& layout, Roles roles) const {
  for (int k = 0; k < roles.inputs; ++k) {
    const Argument& input = inputs_[k];
    PADDLE_OPS_CHECK(has_bit(roles.bit_masks, k) == (input.dtype == DType::Bit), "input ", k,
                     " has dtype ", input.dtype, "; expected ",
                     has_bit(roles.bit_masks, k) ? DType::Bit : compute_dtype);
    if (has_bit(roles.bit_masks, k))
      shape.bind_bit_mask(layout, k, input, input.data());
    else if (input.tensor)
      shape.bind_operand(layout, k, input, input.data());
    else
      layout.operands[k] =
          input.is_placeholder ? Operand{nullptr, result_} : make_constant(input, compute_dtype);
    if (has_bit(roles.broadcast, k)) shape.mark_non_reduced_axes(layout, input);
  }
}

void MapCall::bind_output(Layout& layout, Roles roles, int slot, Output& output) const {
  const bool is_bit_mask = has_bit(roles.bit_masks, slot);
  const bool is_partial =
      has_bit(roles.reduced, slot) && Pattern(layout).get_value_count() != output.prototype->numel;
  if (!output.tensor)
    output.tensor = is_partial ? shape.empty_partial_sum(context, layout, compute_dtype)
                               : allocate(output, is_bit_mask);
  const Argument target(*output.tensor,
                        output.prototype && !is_partial ? output.prototype->first_axis : -1);
  if (is_bit_mask) return shape.bind_bit_mask(layout, slot, target, target.mutable_data());
  shape.bind_operand(layout, slot, target, target.mutable_data());
}

Tensor MapCall::allocate(const Output& output, bool is_bit_mask) const {
  if (is_bit_mask) return context.empty_bytes(get_mask_byte_count(shape.numel()));
  if (!output.prototype || output.prototype->is_placeholder) return shape.empty(context, result_);
  PADDLE_OPS_CHECK(can_convert(output.prototype->dtype, compute_dtype), "an output has dtype ",
                   output.prototype->dtype,
                   "; expected a dtype that converts to the compute dtype ", compute_dtype);
  return shape.empty_like(context, *output.prototype, output.prototype->dtype);
}

bool MapCall::is_complete(const Output& output) const {
  return output.prototype->is_placeholder || output.tensor->numel() == output.prototype->numel;
}

Tensor MapCall::complete_sum(const Output& output) const {
  const Argument& prototype = *output.prototype;
  std::vector<int64_t> summed;
  for (int64_t axis = 0; axis < output.tensor->dim(); ++axis) {
    if (shape.get_argument_axis(prototype, axis) < 0) summed.push_back(axis);
  }
  Tensor sum = shape.empty_like(context, prototype, compute_dtype),
         all_axes = shape.view_with_result_rank(sum, prototype);
  torch::stable::sum_out(all_axes, *output.tensor, summed, true);
  if (prototype.dtype == compute_dtype) return sum;
  Tensor gradient = allocate(output, false);
  return torch::stable::copy_(gradient, sum);
}

void MapCall::allocate_outputs(Roles roles, std::span<Output> outputs) const {
  for (int k = 0; k < roles.outputs; ++k) {
    Output& output = outputs[k];
    if (!output.is_requested || output.tensor) continue;
    output.tensor = allocate(output, has_bit(roles.bit_masks, roles.inputs + k));
    if (has_bit(roles.reduced, roles.inputs + k)) torch::stable::zero_(*output.tensor);
  }
}

bool MapCall::are_full_size(unsigned inputs, DType dtype) const {
  for (int k = 0; k < std::ssize(inputs_); ++k) {
    if (has_bit(inputs, k) && !(shape.is_full(inputs_[k]) && inputs_[k].dtype == dtype))
      return false;
  }
  return true;
}

bool MapCall::can_reduce_together(unsigned inputs) const {
  constexpr int64_t kMinDataToTemporaryRatio = 256;  // as a fraction of the call's elements
  Layout layout = shape.make_layout();
  for (int k = 0; k < std::ssize(inputs_); ++k) {
    if (has_bit(inputs, k)) shape.mark_non_reduced_axes(layout, inputs_[k]);
  }
  fit_to_pattern(layout);
  return Pattern(layout).get_value_count() <= shape.numel() / kMinDataToTemporaryRatio;
}

}  // namespace paddle_ops
