// Checks a convolution's arguments, and describes its tensors for the block programs.
#pragma once

#include "tensors/block_tensors.h"

namespace paddle_ops {

// Each has a value for every spatial axis of x.
struct ConvolutionOptions {
  std::vector<int64_t> stride, padding, dilation;
};

// Its axes are x's spatial ones, after axes of size 1 that bring their count to 3.
class ConvolutionCall {
 public:
  // For a transposed convolution, `output_padding` is given, and the axes describe its adjoint.
  ConvolutionCall(const Tensor& x, const Tensor& weight, const ConvolutionOptions& options,
                  Sizes output_padding = {});

  const DeviceContext context;
  const Argument x, weight;
  convolution::AxisGeometry axes[3];

  std::vector<int64_t> get_output_sizes(int64_t channel_count) const;
  Tensor empty_channels_last(Sizes sizes) const;
  Tensor empty_contiguous(Sizes sizes, DType dtype) const;
  // Returns null data for an absent tensor.
  Array get_vector(const OptionalTensor& bias, int64_t channel_count) const;
  int64_t get_weight_stride(int axis) const;

 private:
  bool is_transposed_;
};

}  // namespace paddle_ops
