#include "bindings/convolution.h"
// The backend's declarations must come first.
#include "convolution/direct.h"

namespace paddle_ops {
namespace {

// A dense convolution, which is transposed if `output_padding` is not empty. The weight and the
// bias may be float32 for a half-precision x.
Tensor direct_convolution(Tensor x, Tensor weight, OptionalTensor bias, std::vector<int64_t> stride,
                          std::vector<int64_t> padding, std::vector<int64_t> dilation,
                          std::vector<int64_t> output_padding) {
  const ConvolutionCall call(x, weight, {stride, padding, dilation}, output_padding);
  const bool is_transposed = !output_padding.empty();
  const int input_axis = is_transposed ? 0 : 1, output_axis = 1 - input_axis;
  PADDLE_OPS_CHECK(call.weight.sizes[input_axis] == call.x.sizes[1], "weight has ", &call.weight,
                   "; expected ", call.x.sizes[1], " input channels");
  convolution::DirectArguments arguments{};
  arguments.sample_count = call.x.sizes[0], arguments.input_channels = call.x.sizes[1];
  arguments.output_channels = call.weight.sizes[output_axis];
  arguments.weight = {call.weight.data(), call.weight.dtype};
  arguments.bias = call.get_vector(bias, arguments.output_channels);
  arguments.weight_input_stride = call.weight.strides[input_axis];
  arguments.weight_output_stride = call.weight.strides[output_axis];
  for (int d = 0; d < 3; ++d) {
    arguments.axes[d] = {call.axes[d], is_transposed};
    arguments.weight_strides[d] = call.get_weight_stride(d);
  }
  const Tensor out = call.empty_channels_last(call.get_output_sizes(arguments.output_channels));
  if (!call.context.has_memory()) return out;
  arguments.input = describe_tensor(call.context, x),
  arguments.output = describe_tensor(call.context, out);
  with_convolution_type(call.x.dtype, [&]<class T>(T) {
    PADDLE_OPS_CHECK(convolution::run_direct<T>(arguments, call.context), "weight has ",
                     &call.weight, "; expected at most ",
                     int64_t{convolution::kMaxDirectWeightCount / 4},
                     " elements for each output channel");
  });
  return out;
}

}  // namespace

PADDLE_OPS_KERNELS(m) { m.impl("direct_convolution", TORCH_BOX(&direct_convolution)); }

}  // namespace paddle_ops
