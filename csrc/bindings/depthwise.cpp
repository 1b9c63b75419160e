#include "bindings/convolution.h"
#include "bindings/norm.h"
// The backend's declarations must come first.
#include "convolution/depthwise_launch.h"

namespace paddle_ops {
namespace {

using namespace convolution;

class DepthwiseBinding : public ConvolutionCall {
 public:
  DepthwiseBinding(const Tensor& x_tensor, const Tensor& weight_tensor,
                   const ConvolutionOptions& options)
      : ConvolutionCall(x_tensor, weight_tensor, options),
        // A thread reuses its loads along the rows, so a single line of taps becomes those.
        row_axis_(axes[1].kernel_size == 1 ? 2 : 1),
        column_axis_(3 - row_axis_) {
    PADDLE_OPS_CHECK(x.rank() <= 4 && weight.sizes[0] == x.sizes[1] && weight.sizes[1] == 1 &&
                         std::ranges::max(weight.sizes.subspan(2)) <= kMaxDepthwiseKernelSize,
                     "weight has ", &weight, "; expected shape [", x.sizes[1],
                     ", 1] and then one or two kernel sizes of at most ",
                     int64_t{kMaxDepthwiseKernelSize});
  }

  StridedTensor<2> describe(const OptionalTensor& tensor) const {
    const StridedTensor<3> full = describe_tensor(context, tensor);
    return {full.data,
            full.sample_stride,
            full.channel_stride,
            {full.strides[row_axis_], full.strides[column_axis_]}};
  }

  DepthwiseCall make_call() const {
    DepthwiseCall call{{}, axes[row_axis_], axes[column_axis_]};
    call.sample_count = x.sizes[0], call.channel_count = x.sizes[1];
    call.arguments.weight = {{weight.data(), weight.dtype, weight.strides[0]},
                             get_weight_stride(row_axis_),
                             get_weight_stride(column_axis_)};
    const int64_t strides[] = {weight.numel / x.sizes[1], axes[2].kernel_size, 1};
    call.arguments.dense = {{.stride = strides[0]}, strides[row_axis_], strides[column_axis_]};
    return call;
  }

  // `vectors` has those of FusedNorm, in its order. Each may have a single value.
  FusedNorm make_norm(std::span<const OptionalTensor, FusedNorm::kVectorCount> vectors, double eps,
                      double negative_slope, int64_t activation) const {
    FusedNorm norm;
    for (int k = 0; const OptionalTensor& vector : vectors) {
      const bool is_single = vector && vector->numel() == 1;
      norm.vectors[k] = get_vector(vector, is_single ? 1 : x.sizes[1]);
      norm.vectors[k++].stride *= !is_single;
    }
    norm.defaults[FusedNorm::kAlpha] = negative_slope;
    norm.pass.eps = eps,
    norm.pass.activation = activation_from_code(activation, /*is_linear=*/true);
    return norm;
  }

  template <DepthwiseMode Mode>
  void run(const DepthwiseCall& call) const {
    with_convolution_type(x.dtype, [&]<class T>(T) {
      const bool has_run = run_depthwise<T, Mode>(call, context);
      PADDLE_OPS_CHECK(has_run, "x has ", &x, " and weight has ", &weight,
                       "; with norms, expected at most 3 x 3 taps, and aligned runs of 4 channels");
    });
  }

 private:
  const int row_axis_, column_axis_;
};

Array get_array(const OptionalTensor& tensor) {
  return tensor ? Array{tensor->data_ptr(), get_dtype(*tensor)} : Array{};
}

// The weight and the bias may be float32 for a half-precision x. With `saves_weight`, the second
// result is a contiguous copy of the weight in the compute type.
std::tuple<Tensor, OptionalTensor> depthwise_forward(Tensor x, Tensor weight, OptionalTensor bias,
                                                     std::vector<int64_t> stride,
                                                     std::vector<int64_t> padding,
                                                     std::vector<int64_t> dilation,
                                                     bool saves_weight) {
  const DepthwiseBinding binding(x, weight, {stride, padding, dilation});
  DepthwiseCall call = binding.make_call();
  call.arguments.bias = binding.get_vector(bias, call.channel_count);
  const Tensor out = binding.empty_channels_last(binding.get_output_sizes(call.channel_count));
  OptionalTensor saved;
  if (saves_weight)
    saved = binding.empty_contiguous(binding.weight.sizes, get_compute_dtype(binding.x.dtype));
  if (!binding.context.has_memory()) return {out, saved};
  call.arguments.window = binding.describe(x), call.arguments.result = binding.describe(out);
  call.arguments.dense.values.data = get_array(saved).data;
  binding.run<DepthwiseMode::kForward>(call);
  return {out, saved};
}

// depthwise_forward between two batch norms in evaluation mode, each with its activation. `eps`,
// `negative_slope` and `activation` have a value for each. `vector_mask` has a bit for each vector
// of the two FusedNorms that `vectors` holds.
Tensor depthwise_with_norms(Tensor x, Tensor weight, OptionalTensor bias,
                            std::vector<int64_t> stride, std::vector<int64_t> padding,
                            std::vector<int64_t> dilation, std::vector<Tensor> vectors,
                            int64_t vector_mask, std::vector<double> eps,
                            std::vector<double> negative_slope, std::vector<int64_t> activation) {
  constexpr int kCount = FusedNorm::kVectorCount;
  const DepthwiseBinding binding(x, weight, {stride, padding, dilation});
  PADDLE_OPS_CHECK(eps.size() == 2 && negative_slope.size() == 2 && activation.size() == 2 &&
                       std::popcount<uint64_t>(vector_mask) == std::ssize(vectors),
                   "expected 2 values in each of eps, negative_slope and activation, and a tensor "
                   "in vectors for each bit of vector_mask");
  OptionalTensor slots[2][kCount];
  for (int k = 0, next = 0; k < 2 * kCount; ++k) {
    if (has_bit(vector_mask, k)) slots[k / kCount][k % kCount] = vectors[next++];
  }
  DepthwiseCall call = binding.make_call();
  call.arguments.bias = binding.get_vector(bias, call.channel_count);
  for (int n = 0; n < 2; ++n)
    call.arguments.norms[n] = binding.make_norm(slots[n], eps[n], negative_slope[n], activation[n]);
  call.arguments.has_input_norm = slots[0][FusedNorm::kMean].has_value();
  const Tensor out = binding.empty_channels_last(binding.get_output_sizes(call.channel_count));
  if (!binding.context.has_memory()) return out;
  call.arguments.window = binding.describe(x), call.arguments.result = binding.describe(out);
  binding.run<DepthwiseMode::kForwardWithNorms>(call);
  return out;
}

// Returns the gradients of x, weight and bias. A dtype code of 0 skips that gradient.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> depthwise_backward(
    Tensor grad_output, Tensor x, Tensor weight, std::vector<int64_t> stride,
    std::vector<int64_t> padding, std::vector<int64_t> dilation, bool needs_grad_x,
    int64_t weight_dtype, int64_t bias_dtype) {
  const DepthwiseBinding binding(x, weight, {stride, padding, dilation});
  DepthwiseCall call = binding.make_call();
  const Argument grad(grad_output);
  const std::vector<int64_t> sizes = binding.get_output_sizes(call.channel_count);
  PADDLE_OPS_CHECK(std::ranges::equal(grad.sizes, sizes) && grad.dtype == binding.x.dtype,
                   "grad_output has ", &grad, "; expected dtype ", binding.x.dtype, " and shape ",
                   Sizes(sizes));
  OptionalTensor grad_x, grad_weight, grad_bias;
  if (needs_grad_x) grad_x = binding.empty_channels_last(binding.x.sizes);
  if (weight_dtype)
    grad_weight = binding.empty_contiguous(binding.weight.sizes, dtype_from_code(weight_dtype));
  if (bias_dtype)
    grad_bias = binding.empty_contiguous(grad.sizes.subspan(1, 1), dtype_from_code(bias_dtype));
  if (!binding.context.has_memory()) return {grad_x, grad_weight, grad_bias};
  call.arguments.window = binding.describe(grad_output);
  call.arguments.result = binding.describe(grad_x);
  if (grad_weight) call.arguments.input = binding.describe(x);
  call.arguments.sums_bias = grad_bias.has_value();
  call.grad_weight = get_array(grad_weight), call.grad_bias = get_array(grad_bias);
  binding.run<DepthwiseMode::kBackward>(call);
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("depthwise_forward", TORCH_BOX(&depthwise_forward));
  m.impl("depthwise_with_norms", TORCH_BOX(&depthwise_with_norms));
  m.impl("depthwise_backward", TORCH_BOX(&depthwise_backward));
}

}  // namespace paddle_ops
