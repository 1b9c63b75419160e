// The shape that some arguments broadcast to, and the order in which a loop visits its axes.
#pragma once

#include "core/layout.h"
#include "tensors/arguments.h"

namespace paddle_ops {

class Broadcast {
 public:
  // The iteration order is the memory order of the first full-size argument. Arguments of
  // DType::Bit are ignored.
  explicit Broadcast(std::span<const Argument> arguments);

  // `order` lists the argument's axes, innermost first.
  Broadcast(const Argument& argument, std::vector<int64_t> order);

  int64_t numel() const { return numel_; }
  Sizes sizes() const { return sizes_; }
  const std::vector<int64_t>& order() const { return order_; }
  bool is_full(const Argument& argument) const {
    return argument.is_placeholder || (argument.tensor && argument.numel == numel_);
  }

  // Allocates a full-size tensor that is dense in iteration order.
  Tensor empty(const DeviceContext& context, DType dtype) const;

  // Like empty(), with the shape of `prototype`.
  Tensor empty_like(const DeviceContext& context, const Argument& prototype, DType dtype) const;

  // Like empty(), with size 1 on the layout's reduced axes.
  Tensor empty_partial_sum(const DeviceContext& context, const Layout& layout, DType dtype) const;

  // Views `tensor`, which has the shape of `prototype`, with size 1 on the missing axes.
  Tensor view_with_result_rank(const Tensor& tensor, const Argument& prototype) const;

  // Returns a layout with no bound operands.
  Layout make_layout() const;
  void bind_operand(Layout& layout, int slot, const Argument& argument, char* data) const;
  void bind_bit_mask(Layout& layout, int slot, const Argument& bytes, char* data) const;

  // Returns the argument's axis that aligns with `axis`, or -1 if it is missing or has size 1.
  int64_t get_argument_axis(const Argument& argument, int64_t axis) const;

  // Marks the axes along which `argument` has a size above 1.
  void mark_non_reduced_axes(Layout& layout, const Argument& argument) const;

 private:
  Tensor empty_dense(const DeviceContext& context, Sizes sizes, int64_t first_axis,
                     DType dtype) const;
  int64_t get_first_axis(const Argument& argument) const;

  // Calls body(layout axis, result axis index) for each axis with a size above 1.
  template <class L, class Body>
  void for_each_axis(L& layout, Body body) const {
    auto next = layout.axes.begin();
    for (const int64_t axis : order_) {
      if (sizes_[axis] > 1) body(*next++, axis);
    }
  }

  std::vector<int64_t> sizes_, order_;  // order_ lists the axes innermost first
  int64_t numel_ = 1;
};

// Returns a contiguous copy.
Tensor clone_contiguous(const Tensor& tensor);

}  // namespace paddle_ops
