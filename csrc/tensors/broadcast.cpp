#include "tensors/broadcast.h"

#include <torch/csrc/stable/ops.h>

#include <numeric>
#include <ranges>
#include <utility>

namespace paddle_ops {

Broadcast::Broadcast(std::span<const Argument> operands) {
  int64_t rank = 0;
  auto arguments =
      operands | std::views::filter([](const Argument& a) { return a.dtype != DType::Bit; });
  for (const Argument& argument : arguments) rank = std::max(rank, argument.rank());
  sizes_.assign(rank, 1);
  for (const Argument& argument : arguments) {
    const int64_t first = get_first_axis(argument);
    PADDLE_OPS_CHECK(first >= 0 && first <= rank - argument.rank(), "an operand of shape ",
                     argument.sizes, " starts at axis ", first, "; expected 0 to ",
                     rank - argument.rank());
    for (int64_t d = 0; d < argument.rank(); ++d) {
      int64_t& size = sizes_[first + d];
      if (size == 1) size = argument.sizes[d];
      PADDLE_OPS_CHECK(argument.sizes[d] == 1 || argument.sizes[d] == size, "an operand of shape ",
                       argument.sizes, " does not broadcast: its axis ", d, " has size ",
                       argument.sizes[d], "; expected 1 or ", size);
    }
  }
  if (std::ranges::count(sizes_, 0)) numel_ = 0;
  for (const int64_t size : sizes_)
    PADDLE_OPS_CHECK(!__builtin_mul_overflow(numel_, size, &numel_),
                     "the element count of the broadcast shape ", sizes_, " overflows int64");

  order_.resize(rank);
  std::iota(order_.rbegin(), order_.rend(), 0);
  const auto reference = std::ranges::find_if(arguments, [&](const Argument& argument) {
    for (int64_t d = 0; d < argument.rank(); ++d) {
      if (argument.sizes[d] > 1 && argument.strides[d] == 0) return false;
    }
    return argument.rank() == rank && argument.numel == numel_;
  });
  if (reference == arguments.end()) return;
  // A size-1 axis sorts before the axis with the same stride, which reproduces dense strides.
  const auto key = [&](int64_t axis) {
    return std::tuple(reference->strides[axis], sizes_[axis] > 1, -axis);
  };
  std::ranges::sort(order_, {}, key);
}

Broadcast::Broadcast(const Argument& argument, std::vector<int64_t> order)
    : sizes_(argument.sizes.begin(), argument.sizes.end()),
      order_(std::move(order)),
      numel_(argument.numel) {}

int64_t Broadcast::get_first_axis(const Argument& argument) const {
  return argument.first_axis == -1 ? std::ssize(sizes_) - argument.rank() : argument.first_axis;
}

int64_t Broadcast::get_argument_axis(const Argument& argument, int64_t axis) const {
  const int64_t argument_axis = axis - get_first_axis(argument);
  return argument_axis >= 0 && argument_axis < argument.rank() && argument.sizes[argument_axis] != 1
             ? argument_axis
             : -1;
}

Tensor Broadcast::empty_dense(const DeviceContext& context, Sizes sizes, int64_t first,
                              DType dtype) const {
  std::vector<int64_t> strides(sizes.size());
  uint64_t stride = 1;  // an empty tensor's other sizes may overflow
  for (const int64_t axis : order_) {
    if (axis < first || axis >= first + std::ssize(sizes)) continue;
    strides[axis - first] = stride;
    stride *= std::max<int64_t>(sizes[axis - first], 1);
  }
  return context.empty(sizes, strides, dtype);
}

Tensor Broadcast::empty(const DeviceContext& context, DType dtype) const {
  return empty_dense(context, sizes_, 0, dtype);
}

Tensor Broadcast::empty_like(const DeviceContext& context, const Argument& prototype,
                             DType dtype) const {
  return empty_dense(context, prototype.sizes, get_first_axis(prototype), dtype);
}

Tensor Broadcast::empty_partial_sum(const DeviceContext& context, const Layout& layout,
                                    DType dtype) const {
  std::vector<int64_t> sizes(sizes_.size(), 1);
  for_each_axis(
      layout, [&](const Axis& axis, int64_t d) { sizes[d] = axis.is_non_reduced ? axis.size : 1; });
  return empty_dense(context, sizes, 0, dtype);
}

Tensor Broadcast::view_with_result_rank(const Tensor& tensor, const Argument& prototype) const {
  std::vector<int64_t> sizes(sizes_.size(), 1);
  std::ranges::copy(prototype.sizes, sizes.begin() + get_first_axis(prototype));
  return torch::stable::view(tensor, sizes);
}

Layout Broadcast::make_layout() const {
  Layout layout;
  layout.axes.reserve(order_.size());
  for (const int64_t axis : order_) {
    if (sizes_[axis] > 1) layout.axes.push_back({sizes_[axis], false, {}});
  }
  return layout;
}

void Broadcast::bind_operand(Layout& layout, int slot, const Argument& argument, char* data) const {
  layout.operands[slot] = {data, argument.dtype};
  for_each_axis(layout, [&](Axis& axis, int64_t d) {
    const int64_t argument_axis = get_argument_axis(argument, d);
    axis.stride[slot] = argument_axis < 0 ? 0 : argument.strides[argument_axis];
  });
}

void Broadcast::bind_bit_mask(Layout& layout, int slot, const Argument& bytes, char* data) const {
  PADDLE_OPS_CHECK(bytes.dtype == DType::Bit && bytes.rank() == 1 && bytes.strides[0] == 1 &&
                       bytes.numel > (numel_ - 1) / 8,
                   "mask has ", &bytes, "; expected a contiguous uint8 vector of at least ", numel_,
                   " bits");
  layout.operands[slot] = {data, DType::Bit};
  int64_t stride = 1;
  for (Axis& axis : layout.axes) axis.stride[slot] = std::exchange(stride, stride * axis.size);
}

void Broadcast::mark_non_reduced_axes(Layout& layout, const Argument& argument) const {
  const int64_t first = get_first_axis(argument);
  PADDLE_OPS_CHECK(first >= 0 && first <= std::ssize(sizes_) - argument.rank(),
                   "an operand of shape ", argument.sizes, " starts at axis ", first,
                   "; expected 0 to ", std::ssize(sizes_) - argument.rank());
  for (int64_t d = 0; d < argument.rank(); ++d)
    PADDLE_OPS_CHECK(argument.sizes[d] == 1 || argument.sizes[d] == sizes_[first + d],
                     "an operand of shape ", argument.sizes, " does not broadcast: its axis ", d,
                     " has size ", argument.sizes[d], "; expected 1 or ", sizes_[first + d]);
  for_each_axis(layout, [&](Axis& axis, int64_t d) {
    axis.is_non_reduced |= get_argument_axis(argument, d) >= 0;
  });
}

Tensor clone_contiguous(const Tensor& tensor) {
  const Argument source(tensor);
  std::vector<int64_t> order(source.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  Tensor copy = Broadcast(source, std::move(order)).empty(DeviceContext(tensor), source.dtype);
  return torch::stable::copy_(copy, tensor);
}

}  // namespace paddle_ops
