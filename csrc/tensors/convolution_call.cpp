#include "tensors/convolution_call.h"

namespace paddle_ops {
namespace {

constexpr int64_t kMaxOption = 1 << 14;  // so that 32-bit indices cannot overflow

int get_option(const char* name, Sizes values, int64_t rank, int64_t axis, int64_t min,
               int64_t max) {
  PADDLE_OPS_CHECK(std::ssize(values) == rank && values[axis] >= min && values[axis] <= max, name,
                   " is ", values, "; expected ", rank, " values from ", min, " to ", max);
  return values[axis];
}

}  // namespace

ConvolutionCall::ConvolutionCall(const Tensor& x_tensor, const Tensor& weight_tensor,
                                 const ConvolutionOptions& options, Sizes output_padding)
    : context(x_tensor),
      x(x_tensor),
      weight(weight_tensor),
      is_transposed_(!output_padding.empty()) {
  context.check_same_device(weight_tensor);
  const int64_t rank = x.rank() - 2;
  PADDLE_OPS_CHECK(rank >= 1 && rank <= 3 && weight.rank() == x.rank(), "x has ", &x,
                   " and weight has ", &weight, "; expected the same rank, from 3 to 5");
  PADDLE_OPS_CHECK(is_float(x_tensor) && can_convert(weight.dtype, get_compute_dtype(x.dtype)),
                   "x and weight have dtypes ", x.dtype, " and ", weight.dtype,
                   "; expected floating-point dtypes with one compute type");
  check_block_sizes("x", x.sizes), check_block_sizes("weight", weight.sizes);
  for (int64_t d = 0; d < rank; ++d) {
    convolution::AxisGeometry& axis = axes[3 - rank + d];
    axis.kernel_size = get_option("the kernel size", weight.sizes.subspan(2), rank, d, 1, 256);
    axis.stride = get_option("stride", options.stride, rank, d, 1, convolution::kMaxStride);
    axis.padding = get_option("padding", options.padding, rank, d, 0, kMaxOption);
    axis.dilation = get_option("dilation", options.dilation, rank, d, 1, kMaxOption);
    const int size = x.sizes[2 + d];
    const int span = axis.dilation * (axis.kernel_size - 1) + 1 - 2 * axis.padding;
    if (is_transposed_) {
      const int extra = get_option("output_padding", output_padding, rank, d, 0, kMaxOption);
      axis.output_size = size, axis.input_size = (size - 1) * axis.stride + span + extra;
    } else {
      axis.input_size = size, axis.output_size = size < span ? 0 : (size - span) / axis.stride + 1;
    }
  }
}

std::vector<int64_t> ConvolutionCall::get_output_sizes(int64_t channel_count) const {
  std::vector<int64_t> sizes{x.sizes[0], channel_count};
  for (const convolution::AxisGeometry& axis : std::span(axes).last(x.rank() - 2))
    sizes.push_back(is_transposed_ ? axis.input_size : axis.output_size);
  check_block_sizes("the output", sizes);
  return sizes;
}

Tensor ConvolutionCall::empty_channels_last(Sizes sizes) const {
  return empty_in_format(context, sizes, x.dtype, /*is_channels_last=*/true);
}

Tensor ConvolutionCall::empty_contiguous(Sizes sizes, DType dtype) const {
  PADDLE_OPS_CHECK(can_convert(dtype, get_compute_dtype(x.dtype)), "a result has dtype ", dtype,
                   "; expected the compute type of x's dtype ", x.dtype);
  return empty_in_format(context, sizes, dtype, /*is_channels_last=*/false);
}

Array ConvolutionCall::get_vector(const OptionalTensor& tensor, int64_t channel_count) const {
  if (!tensor) return {};
  context.check_same_device(*tensor);
  const Argument vector(*tensor);
  PADDLE_OPS_CHECK(vector.rank() == 1 && vector.numel == channel_count &&
                       can_convert(vector.dtype, get_compute_dtype(x.dtype)),
                   "a per-channel operand has ", &vector, "; expected a vector of ", channel_count,
                   " elements with the compute type of ", x.dtype);
  return {vector.data(), vector.dtype, vector.strides[0]};
}

int64_t ConvolutionCall::get_weight_stride(int axis) const {
  const int64_t d = axis + x.rank() - 3;
  return d < 2 ? 0 : weight.strides[d];
}

}  // namespace paddle_ops
