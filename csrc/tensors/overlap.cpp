#include "tensors/overlap.h"

#include <string>

#include "tensors/broadcast.h"

namespace paddle_ops {

Extent::Extent(const Argument& argument, const char* data)
    : begin(reinterpret_cast<uintptr_t>(data)),
      end(begin + (argument.get_last_offset() + 1) * get_element_size(argument.dtype)) {}

bool is_dense(const Argument& argument) {
  // Each iteration finds the axis whose stride is the product of the sizes found so far.
  for (int64_t filled = 1; filled < argument.numel;) {
    int64_t d = argument.rank() - 1;
    while (d >= 0 && (argument.sizes[d] == 1 || argument.strides[d] != filled)) --d;
    if (d < 0) return false;
    filled *= argument.sizes[d];
  }
  return true;
}

OptionalTensor clone_if_aliased(const char* op, const char* name, const Argument& target,
                                const OptionalTensor& tensor) {
  if (!tensor) return tensor;
  const Argument input(*tensor);
  const char* const a = target.mutable_data();  // materializes a copy-on-write tensor
  const char* const b = input.data();
  if (!a || !b || !Extent(target, a).overlaps({input, b})) return tensor;
  if (a == b && input.dtype == target.dtype && std::ranges::equal(input.sizes, target.sizes) &&
      std::ranges::equal(input.strides, target.strides)) {
    return tensor;
  }
  if (!is_dense(target) || !is_dense(input)) return clone_contiguous(*tensor);
  throw std::runtime_error(
      std::string(op) + ": " + name +
      " and x overlap: some of their elements refer to a single memory location; clone() " + name +
      " first");
}

}  // namespace paddle_ops
