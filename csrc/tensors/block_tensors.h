// Checks, allocates and describes the tensors of the block programs, which use 32-bit indices.
#pragma once

#include "convolution/geometry.h"
#include "tensors/arguments.h"

namespace paddle_ops {

void check_block_sizes(const char* name, Sizes sizes);

Tensor empty_in_format(const DeviceContext& context, Sizes sizes, DType dtype,
                       bool is_channels_last);

// Takes a tensor of rank 3 to 5. The result has null data for an absent one.
convolution::StridedTensor<3> describe_tensor(const DeviceContext& context,
                                              const OptionalTensor& tensor);

}  // namespace paddle_ops
