// One call of a map op: checks the arguments, allocates the outputs, and builds each pass's layout.
#pragma once

#include "core/pass.h"
#include "tensors/broadcast.h"

namespace paddle_ops {

// The destination of one output of a pass. By default the output is not requested.
struct Output {
  OptionalTensor tensor;
  const Argument* prototype = nullptr;  // its shape and dtype; null for the result's
  bool is_requested = false;

  static Output result() { return {{}, nullptr, true}; }
  static Output into(const Tensor& tensor) { return {tensor, nullptr, true}; }
  static Output like(const Argument& prototype, bool is_requested) {
    return {{}, &prototype, is_requested};
  }
};

class MapCall {
 public:
  // The call's shape is the broadcast shape of `inputs`, excluding those of DType::Bit.
  MapCall(std::span<const Argument> inputs, DType result, bool integers);

  DeviceContext context;
  const Broadcast shape;
  const DType compute_dtype;

  bool has_work() const { return shape.numel() > 0 && context.has_memory(); }

  void check_result_shape(const char* name, const Argument& argument) const;

  // Allocates the requested outputs, and returns a layout that fits a Pattern with every operand
  // bound. A reduced output may be a partial sum in the compute dtype.
  Layout make_layout(Roles roles, std::span<Output> outputs) const;

  // complete_sum() reduces a partial sum over its remaining axes.
  bool is_complete(const Output& output) const;
  Tensor complete_sum(const Output& output) const;

  // Allocates the outputs of a call that runs no loop, and zeroes the reduced ones.
  void allocate_outputs(Roles roles, std::span<Output> outputs) const;

  // Returns true if the inputs in the slot mask `inputs` are full-size and have `dtype`.
  bool are_full_size(unsigned inputs, DType dtype) const;

  // Returns true if one pass can sum the gradients of `inputs` without a large temporary.
  bool can_reduce_together(unsigned inputs) const;

 private:
  void bind_inputs(Layout& layout, Roles roles) const;
  void bind_output(Layout& layout, Roles roles, int slot, Output& output) const;
  Tensor allocate(const Output& output, bool is_bit_mask) const;

  std::span<const Argument> inputs_;
  DType result_;
};

}  // namespace paddle_ops
