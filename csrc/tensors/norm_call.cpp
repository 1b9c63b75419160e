#include "tensors/norm_call.h"

#include <utility>

namespace paddle_ops {
namespace {

int64_t get_channel_count(const Argument& x, int64_t groups) {
  PADDLE_OPS_CHECK(x.dtype != DType::Bit && !is_integer(x.dtype), "x has dtype ", x.dtype,
                   "; expected a floating-point dtype");
  PADDLE_OPS_CHECK(x.rank() >= 2 && x.numel > 0, "x has shape ", x.sizes,
                   "; expected at least 2 axes and 1 element");
  PADDLE_OPS_CHECK(groups == 0 || (groups > 0 && x.sizes[1] % groups == 0), "groups is ", groups,
                   "; expected 0 or a divisor of the channel count ", x.sizes[1]);
  return x.sizes[1];
}

}  // namespace

NormCall::NormCall(const Tensor& tensor, int64_t group_count, const OptionalTensor& scale)
    : context(tensor),
      x(tensor),
      compute_dtype(get_compute_dtype(x.dtype)),
      per_sample(group_count != 0),
      has_sample_scale(scale.has_value()),
      channels(get_channel_count(x, group_count)),
      groups(per_sample ? group_count : channels),
      channels_per_group(channels / groups),
      samples(per_sample || has_sample_scale ? x.sizes[0] : 1),
      shape_({&x, 1}) {
  if (scale) {
    const Argument values(*scale);
    check_operand("sample_scale", values);
    PADDLE_OPS_CHECK(values.rank() >= 1 && values.sizes[0] == samples && values.numel == samples,
                     "sample_scale has shape ", values.sizes, "; expected [", samples, ", 1, ...]");
    sample_scale = {values.data(), values.dtype, values.strides[0]};
  }
  std::vector<int64_t> order = shape_.order();
  // The finalize ops require the sample axis to be outside the channel axis.
  const auto sample = std::ranges::find(order, 0), channel = std::ranges::find(order, 1);
  if (samples > 1 && channels > 1 && sample < channel) std::iter_swap(sample, channel);
  axes_.reserve(order.size() + 1);
  for (const int64_t axis : order) {
    if (axis == 1) {
      axes_.push_back({AxisKind::kChannelInGroup, axis, channels_per_group});
      axes_.push_back({AxisKind::kGroup, axis, groups});
    } else {
      axes_.push_back(
          {axis == 0 && samples > 1 ? AxisKind::kSample : AxisKind::kReduced, axis, x.sizes[axis]});
    }
  }
  std::erase_if(axes_, [](const AxisInfo& axis_info) { return axis_info.size == 1; });
}

void NormCall::check_dtype(const char* name, DType dtype) const {
  PADDLE_OPS_CHECK(can_convert(dtype, compute_dtype), "the dtype of ", name, " is ", dtype,
                   "; expected a dtype that converts to the compute dtype ", compute_dtype);
}

void NormCall::check_operand(const char* name, const Argument& argument) const {
  context.check_same_device(*argument.tensor);
  check_dtype(name, argument.dtype);
}

Array NormCall::get_channel_values(const char* name, const OptionalTensor& tensor,
                                   bool may_be_single) const {
  if (!tensor) return {};
  const Argument values(*tensor);
  check_operand(name, values);
  const bool is_single = values.numel == 1 && (may_be_single || channels == 1);
  PADDLE_OPS_CHECK(is_single || (values.rank() == 1 && values.numel == channels), name,
                   " has shape ", values.sizes, "; expected [", channels, "]",
                   may_be_single ? " or 1 element" : "");
  return {values.data(), values.dtype, is_single ? 0 : values.strides[0]};
}

Array NormCall::get_mutable_channel_values(const char* name, const OptionalTensor& tensor,
                                           bool may_be_single) const {
  if (tensor) Argument(*tensor).mutable_data();  // materializes a copy-on-write tensor
  const Array values = get_channel_values(name, tensor, may_be_single);
  PADDLE_OPS_CHECK(values.stride != 0 || tensor->numel() == 1, name,
                   " overlaps itself: its stride is 0; clone() it first");
  return values;
}

Array NormCall::get_group_values(const char* name, const Tensor& tensor) const {
  const Argument values(tensor);
  check_operand(name, values);
  PADDLE_OPS_CHECK(values.rank() == 1 && values.numel == get_total_group_count(), name,
                   " has shape ", values.sizes, "; expected [", get_total_group_count(), "]");
  return {values.data(), values.dtype, values.strides[0]};
}

int64_t* NormCall::get_counter(const OptionalTensor& tensor) const {
  if (!tensor) return nullptr;
  const Argument counter(*tensor);
  context.check_same_device(*tensor);
  PADDLE_OPS_CHECK(counter.dtype == DType::I64 && counter.numel == 1,
                   "num_batches_tracked has dtype ", counter.dtype, " and ", counter.numel,
                   " elements; expected dtype int64 and 1 element");
  return reinterpret_cast<int64_t*>(counter.mutable_data());
}

Tensor NormCall::empty_saved_values() const {
  return empty_vector(get_saved_size(), compute_dtype);
}

SavedValues NormCall::split_saved_values(const OptionalTensor& saved) const {
  if (!saved) return {};
  const Argument values(*saved);
  context.check_same_device(*saved);
  PADDLE_OPS_CHECK(
      values.dtype == compute_dtype && values.numel == get_saved_size() && saved->is_contiguous(),
      "saved has ", &values, "; expected ", get_saved_size(), " contiguous elements of dtype ",
      compute_dtype);
  char* data = values.data();
  if (!data) return {};
  const auto next_section = [&](int64_t size) {
    return Array{std::exchange(data, data + size * get_element_size(compute_dtype)), compute_dtype};
  };
  return {.mean = next_section(get_total_group_count()),
          .variance = next_section(get_total_group_count()),
          .parameters = {.input_bias = next_section(channels),
                         .weight = next_section(channels),
                         .bias = next_section(channels),
                         .alpha = next_section(channels)}};
}

Tensor NormCall::empty_like_x(const char* name, DType dtype) const {
  check_dtype(name, dtype);
  return shape_.empty(context, dtype);
}

Tensor NormCall::empty_vector(int64_t size, DType dtype) const {
  const int64_t sizes[] = {size}, strides[] = {1};
  return context.empty(sizes, strides, dtype);
}

NormLayoutBuilder::NormLayoutBuilder(const NormCall& call) : call_(call) {
  layout_.axes.reserve(call.axes_.size());
  for (const AxisInfo& axis_info : call.axes_) layout_.axes.push_back({axis_info.size, false, {}});
}

NormLayoutBuilder& NormLayoutBuilder::add_input(const char* name, const Tensor& tensor) {
  const Argument argument(tensor);
  return bind_full_size(name, argument, argument.data());
}

NormLayoutBuilder& NormLayoutBuilder::add_output(const OptionalTensor& tensor) {
  if (!tensor) return ++slot_, *this;
  const Argument argument(*tensor);
  return bind_full_size("an output", argument, argument.mutable_data());
}

NormLayoutBuilder& NormLayoutBuilder::bind_full_size(const char* name, const Argument& argument,
                                                     char* data) {
  call_.check_operand(name, argument);
  PADDLE_OPS_CHECK(std::ranges::equal(argument.sizes, call_.x.sizes), name, " has shape ",
                   argument.sizes, "; expected x's shape ", call_.x.sizes);
  layout_.operands[slot_] = {data, argument.dtype};
  for (Axis* axis = layout_.axes.data(); const AxisInfo& axis_info : call_.axes_) {
    const int64_t step = axis_info.kind == AxisKind::kGroup ? call_.channels_per_group : 1;
    axis++->stride[slot_] = argument.strides[axis_info.axis] * step;
  }
  return ++slot_, *this;
}

NormLayoutBuilder& NormLayoutBuilder::add_per_channel(Array values, double default_value) {
  return bind_broadcast(values, default_value, 0, call_.channels_per_group, 1);
}

NormLayoutBuilder& NormLayoutBuilder::add_per_group(Array values, double default_value) {
  return bind_broadcast(values, default_value, call_.per_sample ? call_.groups : 0, 1, 0);
}

NormLayoutBuilder& NormLayoutBuilder::add_per_sample(Array values, double default_value) {
  return bind_broadcast(values, default_value, 1, 0, 0);
}

NormLayoutBuilder& NormLayoutBuilder::bind_broadcast(Array values, double default_value,
                                                     int64_t sample_step, int64_t group_step,
                                                     int64_t channel_step) {
  layout_.operands[slot_] = values.data ? Operand{static_cast<char*>(values.data), values.dtype}
                                        : Operand::from_number(default_value, call_.compute_dtype);
  const int64_t steps[] = {sample_step, group_step, channel_step, 0};  // indexed by AxisKind
  for (Axis* axis = layout_.axes.data(); const AxisInfo& axis_info : call_.axes_) {
    axis->stride[slot_] = values.data ? steps[static_cast<int>(axis_info.kind)] * values.stride : 0;
    axis->is_non_reduced |= axis->stride[slot_] != 0;
    ++axis;
  }
  return ++slot_, *this;
}

Layout& NormLayoutBuilder::reduce_by_group() {
  for (Axis* axis = layout_.axes.data(); const AxisInfo& axis_info : call_.axes_)
    axis++->is_non_reduced |= (axis_info.kind == AxisKind::kSample && call_.per_sample) ||
                              axis_info.kind == AxisKind::kGroup;
  return layout_;
}

Layout& NormLayoutBuilder::reduce_by_channel() {
  for (Axis* axis = layout_.axes.data(); const AxisInfo& axis_info : call_.axes_)
    axis++->is_non_reduced |= axis_info.kind != AxisKind::kReduced;
  return layout_;
}

}  // namespace paddle_ops
