// Overlap checks between an in-place op's target and its other inputs.
#pragma once

#include "tensors/arguments.h"

namespace paddle_ops {

// The half-open address range of a tensor whose first element is at `data`.
struct Extent {
  uintptr_t begin, end;

  Extent(const Argument& argument, const char* data);

  bool overlaps(Extent other) const { return begin < other.end && other.begin < end; }
  bool operator==(const Extent&) const = default;
};

// Returns true if the tensor is non-overlapping and dense, in any axis order.
bool is_dense(const Argument& argument);

// Returns `input`, or a copy if it is interleaved with `target`, so that no write to `target`
// changes it before it is read. As in PyTorch, partial overlap of two dense tensors is an error.
OptionalTensor clone_if_aliased(const char* op, const char* name, const Argument& target,
                                const OptionalTensor& input);

}  // namespace paddle_ops
