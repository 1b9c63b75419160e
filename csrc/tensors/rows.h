// One call of a row reduction: checks the arguments, allocates, and builds the layout.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <numeric>
#include <utility>

#include "tensors/broadcast.h"

namespace paddle_ops {

// A tensor viewed as rows: the reduced axes innermost, in memory order, then the others.
class Rows {
 public:
  Rows(const Argument& x, int64_t axes)
      : axes_(axes),
        rank_(x.rank()),
        shape_(x, get_axis_order(x, axes)),
        layout(shape_.make_layout()) {
    PADDLE_OPS_CHECK(x.numel > 0, "x has shape ", x.sizes, "; expected at least 1 element");
    int64_t length = 1;
    for (int64_t d = 0; d < rank_; ++d) length *= is_reduced(d) ? x.sizes[d] : 1;
    PADDLE_OPS_CHECK(length <= kMaxRowLength, "the reduced axes have ", length,
                     " elements; expected at most ", kMaxRowLength);
    for (int64_t inner_size = 1; Axis& axis : layout.axes) {
      axis.is_non_reduced = inner_size >= length;
      inner_size *= axis.size;
    }
  }

  void bind_input(const DeviceContext& context, const Argument& x) {
    shape_.bind_operand(layout, kRowInput, x, x.data());
    if (is_indexable(kRowInput, OffsetCalculator::kAllAxes)) return;
    Tensor& copy = copies_.emplace_back(empty_gradient(context, x.dtype));
    bind_input(context, torch::stable::copy_(copy, *x.tensor));
  }

  // Binds an operand with one element per row, with or without the reduced axes.
  void bind_row_operand(int slot, Argument operand) {
    char* const data = operand.data();
    const bool keepdim = operand.rank() == rank_;
    PADDLE_OPS_CHECK(std::ranges::equal(operand.sizes, get_result_sizes(keepdim)),
                     slot == kRowResult ? "out" : "grad_output", " has shape ", operand.sizes,
                     "; expected ", get_result_sizes(keepdim));
    std::vector<int64_t> sizes = get_result_sizes(true), strides(rank_);
    for (int64_t d = 0, operand_axis = 0; d < rank_; ++d)
      strides[d] = keepdim || !is_reduced(d) ? operand.strides[operand_axis++] : 0;
    operand.sizes = sizes, operand.strides = strides;
    shape_.bind_operand(layout, slot, operand, data);
    if (is_indexable(slot, OffsetCalculator::kNonReducedAxes)) return;
    bind_row_operand(slot, copies_.emplace_back(clone_contiguous(*operand.tensor)));
  }

  Tensor empty_result(const DeviceContext& context, bool keepdim, DType dtype) const {
    const std::vector<int64_t> sizes = get_result_sizes(keepdim);
    std::vector<int64_t> strides(sizes.size());
    std::exclusive_scan(sizes.rbegin(), sizes.rend(), strides.rbegin(), int64_t{1},
                        std::multiplies{});
    return context.empty(sizes, strides, dtype);
  }

  // Returns the layout that maps the input to the result, for rows of length 1.
  Layout& make_map_layout(DType result) {
    layout.operands[kRowResult].dtype = result;
    for (int64_t stride = 1; Axis& axis : layout.axes)
      axis.is_non_reduced = false,
      axis.stride[kRowResult] = std::exchange(stride, stride * axis.size);
    return layout;
  }

  Tensor empty_gradient(const DeviceContext& context, DType dtype) const {
    return shape_.empty(context, dtype);
  }

 private:
  bool is_reduced(int64_t axis) const { return axes_ >> axis & 1; }

  // The row loops index a strided operand in 32 bits; a larger one is copied first.
  bool is_indexable(int slot, OffsetCalculator::AxisSet axis_set) const {
    const OffsetCalculator calculator(layout, slot, axis_set);
    return calculator.is_dense() ||
           (calculator.fits_32_bit_indexing() && layout.numel() <= kIndexLimit);
  }

  static std::vector<int64_t> get_axis_order(const Argument& x, int64_t axes) {
    PADDLE_OPS_CHECK(x.rank() < 63 && axes >= 0 && axes >> x.rank() == 0, "axes is ", axes,
                     " and x has rank ", x.rank(),
                     "; expected a bit mask of x's axes and a rank below 63");
    std::vector<int64_t> order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t d) {
      return axes >> d & 1 ? std::tuple(0, x.strides[d], -d) : std::tuple(1, int64_t{0}, -d);
    });
    return order;
  }

  std::vector<int64_t> get_result_sizes(bool keepdim) const {
    std::vector<int64_t> sizes;
    sizes.reserve(rank_);
    for (int64_t d = 0; d < rank_; ++d) {
      if (keepdim || !is_reduced(d)) sizes.push_back(is_reduced(d) ? 1 : shape_.sizes()[d]);
    }
    return sizes;
  }

  int64_t axes_, rank_;
  Broadcast shape_;
  std::vector<Tensor> copies_;

 public:
  Layout layout;
};

}  // namespace paddle_ops
