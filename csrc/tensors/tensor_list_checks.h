// Checks that two tensor lists form pairs that can be updated in any order.
#pragma once

#include "core/multi_tensor.h"
#include "tensors/arguments.h"

namespace paddle_ops {

struct IndependentPairs {
  std::vector<TensorPair> same_layout;
  std::vector<size_t> other_layout_indices;  // pairs whose x and y have different strides
};

// Omits empty and duplicate pairs. Returns nullopt unless every x is dense, has its y's shape and a
// compute dtype that y converts to, is on the context's device, and overlaps no other operand.
std::optional<IndependentPairs> find_independent_pairs(const DeviceContext& context,
                                                       std::span<const Tensor> xs,
                                                       std::span<const Tensor> ys,
                                                       const OptionalTensor& scalar);

}  // namespace paddle_ops
