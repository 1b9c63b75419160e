#include "bindings/norm.h"

namespace paddle_ops {
namespace {

// The bits of `output_mask`, and the order of the results.
enum GradientIndex { kX, kResidual, kInputBias, kWeight, kBias, kAlpha, kGradientCount };
constexpr const char* kInputNames[] = {"x", "residual", "input_bias", "weight", "bias", "alpha"};
using NormGradients = std::array<OptionalTensor, kGradientCount>;

struct NormBackwardInputs {
  Tensor grad_output, x;
  OptionalTensor residual;  // the output instead, if `has_output`
  OptionalTensor saved;     // if None, no gradient may depend on statistics or parameters
  bool has_output;
  int64_t output_mask;
  int64_t input_bias_dtype, weight_dtype, bias_dtype, alpha_dtype;  // 0 for an absent parameter
  bool has_single_alpha;
  // Added to grad_output. The residual's gradient is then always returned, in grad_output's dtype.
  OptionalTensor second_grad_output;
  OptionalTensor sample_scale;
};

// The backward phases, which compute the allocated `grad_inputs`. `inputs` must outlive the object.
class NormBackward {
 public:
  NormBackward(const NormBackwardInputs& inputs, const NormConfig& config)
      : call(inputs.x, config.groups, inputs.sample_scale),
        inputs_(inputs),
        saved_(call.split_saved_values(inputs.saved)),
        arguments_(call, config, get_parameters(), inputs.residual.has_value()),
        grad_output_(inputs.grad_output) {
    PADDLE_OPS_CHECK(inputs.saved || !config.training,
                     "saved is None; expected norm_forward's second result if training is True");
    PADDLE_OPS_CHECK(!inputs.second_grad_output || !config.activates_first,
                     "activates_first is True; expected False if second_grad_output is given");
    arguments_.has_output = inputs.has_output;
  }

  const NormCall call;
  NormGradients grad_inputs;

  // Returns the mask of the gradients that the apply phase computes. The reduction does the others.
  int64_t get_apply_mask() const {
    const NormConfig& config = arguments_.config;
    if (!config.training && !config.activates_first) return 0;
    const bool reduces_input_bias = !NormPassArguments::cancels_input_bias(call, config);
    return 1 << kX | reduces_input_bias << kInputBias | config.activates_first << kAlpha;
  }

  // Allocates the requested gradients among those in `phase_mask`.
  void allocate_gradients(int64_t phase_mask) {
    const int64_t mask =
        (inputs_.output_mask | inputs_.second_grad_output.has_value() << kResidual) & phase_mask;
    for (int k = 0; k < kGradientCount; ++k) {
      if (mask >> k & 1) grad_inputs[k] = allocate_gradient(k);
    }
    if (!call.context.has_memory()) return;
    grad_alpha_ = get_gradient_values(kAlpha);
    if (grad_inputs[kAlpha] && grad_alpha_.stride == 0) {
      grad_alpha_by_channel_ =
          call.context.allocate_workspace(call.channels * get_element_size(call.compute_dtype));
      grad_alpha_ = {grad_alpha_by_channel_.get(), call.compute_dtype};
    }
  }

  // Transposes a grad_output of another memory order into `buffer`, where that is profitable.
  void reorder_grad_output(const Tensor& buffer) {
    NormLayoutBuilder builder(call);
    Layout& layout = builder.add_input("grad_output", grad_output_).add_output(buffer).get_layout();
    backend::reorder_inputs(layout, {1, 1}, call.context);
    if (layout.operands[0].data == layout.operands[1].data) grad_output_ = buffer;
  }

  // The reduction phase. It writes `grad_coefficients` unless that is null.
  void reduce(void* grad_coefficients) const {
    NormLayoutBuilder builder = arguments_.bind_inputs(call, saved_.mean, saved_.variance);
    builder.add_input("grad_output", grad_output_);
    if (inputs_.second_grad_output)
      builder.add_input("second_grad_output", *inputs_.second_grad_output);
    if (inputs_.residual) builder.add_input("residual", *inputs_.residual);
    Layout& layout =
        builder.add_output(grad_inputs[kResidual])
            .add_output(has_bit(get_apply_mask(), kX) ? OptionalTensor{} : grad_inputs[kX])
            .reduce_by_channel();
    layout.is_reversed = true;
    const bool needs_sums = grad_coefficients || grad_inputs[kInputBias] || grad_inputs[kWeight] ||
                            grad_inputs[kBias] || grad_inputs[kAlpha];
    Partials partials;
    const auto run = [&](const auto& pass) { partials = run_pass(layout, pass, needs_sums); };
    if (!inputs_.second_grad_output)
      arguments_.with_pass<NormBackwardReduce>(inputs_.residual.has_value(), run);
    else if (inputs_.residual)
      run(arguments_.make_pass<NormBackwardReduceTwoGrads<PerElement>>());
    else
      run(arguments_.make_pass<NormBackwardReduceTwoGrads<>>());
    if (!partials.memory) return;
    with_compute_type(call.compute_dtype, [&]<class A>(A) {
      finalize_reduction(partials, static_cast<A*>(grad_coefficients));
    });
  }

  // Returns true if the apply phase can read dz from `grad_residual`, instead of recomputing it
  // from grad_output and the residual. The sum of two gradients is read even if it was rounded, as
  // autograd would have rounded it too.
  bool can_read_dz(const OptionalTensor& grad_residual) const {
    if (!grad_residual) return false;
    const DType dtype = get_dtype(*grad_residual);
    return inputs_.second_grad_output || dtype == call.compute_dtype ||
           (arguments_.config.activation.has_binary_derivative() &&
            dtype == get_dtype(grad_output_));
  }

  // The apply phase.
  void apply(Array mean_coefficients, Array variance_coefficients,
             const OptionalTensor& grad_residual, bool follows_finalize) const {
    NormPassArguments arguments = arguments_;
    const bool reads_dz = can_read_dz(grad_residual), has_residual = inputs_.residual && !reads_dz;
    if (reads_dz) {
      arguments.parameters.alpha = {};
      arguments.config.negative_slope = 1, arguments.config.activation = {};
    }
    NormLayoutBuilder builder = arguments.bind_inputs(call, saved_.mean, saved_.variance);
    reads_dz ? builder.add_input("grad_residual", *grad_residual)
             : builder.add_input("grad_output", grad_output_);
    builder.add_per_group(mean_coefficients, 0).add_per_group(variance_coefficients, 0);
    if (has_residual) builder.add_input("residual", *inputs_.residual);
    Layout& layout = builder.add_output(grad_inputs[kX]).get_layout();
    layout.follows_finalize = follows_finalize;
    const int64_t mask = get_apply_mask();
    const Array grad_input_bias =
        has_bit(mask, kInputBias) ? get_gradient_values(kInputBias) : Array{};
    const Array grad_alpha = has_bit(mask, kAlpha) ? grad_alpha_ : Array{};
    const bool needs_sums = grad_input_bias.data || grad_alpha.data;
    if (needs_sums)
      builder.reduce_by_channel();
    else
      fit_to_pattern(layout);
    Partials partials;
    arguments.with_pass<NormBackwardApply>(
        has_residual, [&](const auto& pass) { partials = run_pass(layout, pass, needs_sums); });
    if (!needs_sums) return;
    with_compute_type(call.compute_dtype, [&]<class A>(A) {
      using Op = InputBiasGradients<A>;
      const Op op{partials.get_states<typename Op::Accumulator, A>(), call.channels,
                  grad_input_bias, grad_alpha};
      finalize_in_stages(op, {call.channels, partials.partial_count, call.samples}, call.context);
    });
  }

  // Sums the gradient of a single alpha over the channels. Call it after the last phase.
  void finalize_grad_alpha() const {
    if (!grad_alpha_by_channel_) return;
    with_compute_type(call.compute_dtype, [&]<class A>(A) {
      backend::finalize(
          SumToScalar<A>{static_cast<A*>(grad_alpha_.data), get_gradient_values(kAlpha)},
          {1, call.channels}, call.context);
    });
  }

 private:
  NormParameters get_parameters() const {
    NormParameters parameters = saved_.parameters;
    if (!inputs_.input_bias_dtype) parameters.input_bias = {};
    if (!inputs_.weight_dtype) parameters.weight = {};
    if (!inputs_.bias_dtype) parameters.bias = {};
    if (!inputs_.alpha_dtype) parameters.alpha = {};
    if (inputs_.has_single_alpha) parameters.alpha.stride = 0;
    return parameters;
  }

  Tensor allocate_gradient(int index) const {
    if (index == kX) return call.empty_like_x("x", call.x.dtype);
    if (index == kResidual && inputs_.second_grad_output)
      return call.empty_like_x("grad_output", get_dtype(inputs_.grad_output));
    const int64_t code = index == kInputBias ? inputs_.input_bias_dtype
                         : index == kWeight  ? inputs_.weight_dtype
                         : index == kBias    ? inputs_.bias_dtype
                                             : inputs_.alpha_dtype;
    PADDLE_OPS_CHECK(index == kResidual ? inputs_.residual.has_value() : code != 0,
                     "output_mask requests the gradient of ", kInputNames[index],
                     ", which is absent");
    if (index == kResidual) return call.empty_like_x("residual", get_dtype(*inputs_.residual));
    return call.empty_vector(index == kAlpha && inputs_.has_single_alpha ? 1 : call.channels,
                             dtype_from_code(code));
  }

  Array get_gradient_values(GradientIndex index) const {
    return call.get_mutable_channel_values(kInputNames[index], grad_inputs[index],
                                           /*may_be_single=*/index == kAlpha);
  }

  template <class P>
  Partials run_pass(Layout& layout, const P& pass, bool needs_sums) const {
    return backend::run_map(layout, pass, call.compute_dtype,
                            needs_sums ? Reductions::kKeepPartials : Reductions::kWriteOutputs,
                            call.context);
  }

  template <class A>
  void finalize_reduction(const Partials& partials, A* grad_coefficients) const {
    const GradientSums<A> sums{partials.get_states<typename GradientSums<A>::Accumulator, A>(),
                               {static_cast<A*>(saved_.mean.data), call.get_total_group_count()},
                               arguments_.parameters.weight,
                               call.sample_scale,
                               call.per_sample,
                               call.groups,
                               call.channels_per_group,
                               arguments_.config.eps,
                               static_cast<double>(call.get_group_numel()),
                               grad_coefficients};
    const int64_t apply_mask = get_apply_mask();
    ChannelGradients<A> channel_op{
        sums,
        get_gradient_values(kBias),
        get_gradient_values(kWeight),
        has_bit(apply_mask, kAlpha) ? Array{} : grad_alpha_,
        has_bit(apply_mask, kInputBias) ? Array{} : get_gradient_values(kInputBias),
        /*cancels_input_bias=*/arguments_.config.training};
    const FinalizeExtent channel_extent{call.channels, partials.partial_count, call.samples};
    if (call.per_sample && grad_coefficients) {
      channel_op.grad_coefficients = nullptr;
      const GroupGradCoefficients<A> group_op{sums};
      const FinalizeExtent group_extent{call.get_total_group_count(), partials.partial_count,
                                        call.channels_per_group};
      if (get_first_stage_chunk_count(channel_extent) == 1)
        return backend::finalize(group_op, group_extent, channel_op, channel_extent, call.context);
      backend::finalize(group_op, group_extent, call.context);
    }
    finalize_in_stages(channel_op, channel_extent, call.context);
  }

  const NormBackwardInputs& inputs_;
  const SavedValues saved_;
  NormPassArguments arguments_;
  Tensor grad_output_;
  Array grad_alpha_;                 // a value for each channel
  Workspace grad_alpha_by_channel_;  // the memory of grad_alpha_, for a single alpha
};

// Returns the gradient of each of norm_forward's first six inputs whose bit is set in output_mask.
auto norm_backward(const NormBackwardInputs& inputs, const NormConfig& config) {
  NormBackward norm(inputs, config);
  const NormCall& call = norm.call;
  NormGradients& grad_inputs = norm.grad_inputs;
  norm.allocate_gradients(/*phase_mask=*/~0);
  if (!call.context.has_memory()) return std::tuple_cat(std::move(grad_inputs));
  if (inputs.output_mask & norm.get_apply_mask()) {
    const int64_t row_bytes = call.get_total_group_count() * get_element_size(call.compute_dtype);
    Workspace grad_coefficients;  // fixed statistics have none
    if (config.training) grad_coefficients = call.context.allocate_workspace(2 * row_bytes);
    char* const data = static_cast<char*>(grad_coefficients.get());
    // Both phases read grad_output, so it is transposed once, into dx.
    if (grad_inputs[kX]) norm.reorder_grad_output(*grad_inputs[kX]);
    norm.reduce(data);
    norm.apply({data, call.compute_dtype}, {data ? data + row_bytes : nullptr, call.compute_dtype},
               grad_inputs[kResidual], /*follows_finalize=*/config.training);
  } else {
    norm.reduce(nullptr);
  }
  norm.finalize_grad_alpha();
  return std::tuple_cat(std::move(grad_inputs));
}

// The reduction phase of a norm in training. Returns its subset of norm_backward's results, and a
// vector with each group's mean coefficient followed by each group's variance coefficient.
auto norm_backward_reduce(const NormBackwardInputs& inputs, const NormConfig& config) {
  PADDLE_OPS_CHECK(config.training, "training is False; expected True");
  NormBackward norm(inputs, config);
  const NormCall& call = norm.call;
  norm.allocate_gradients(~norm.get_apply_mask());
  const Tensor grad_coefficients =
      call.empty_vector(2 * call.get_total_group_count(), call.compute_dtype);
  if (call.context.has_memory()) {
    if (has_bit(inputs.output_mask, kX) &&
        !std::ranges::equal(Argument(inputs.grad_output).strides, call.x.strides))
      norm.reorder_grad_output(call.empty_like_x("x", call.x.dtype));
    norm.reduce(grad_coefficients.data_ptr());
    norm.finalize_grad_alpha();
  }
  return std::tuple_cat(std::move(norm.grad_inputs), std::tuple(grad_coefficients));
}

// The apply phase of a norm in training. Returns the rest of norm_backward's results.
// `grad_residual` is norm_backward_reduce's result.
auto norm_backward_apply(const NormBackwardInputs& inputs, const NormConfig& config,
                         const OptionalTensor& grad_residual, const Tensor& mean_coefficients,
                         const Tensor& variance_coefficients) {
  PADDLE_OPS_CHECK(config.training, "training is False; expected True");
  PADDLE_OPS_CHECK(grad_residual || !inputs.second_grad_output,
                   "grad_residual is None; expected a tensor if second_grad_output is given");
  PADDLE_OPS_CHECK(!grad_residual || !config.activates_first,
                   "activates_first is True; expected False if grad_residual is given");
  NormBackward norm(inputs, config);
  const NormCall& call = norm.call;
  const Array mean_values = call.get_group_values("mean_coefficients", mean_coefficients);
  const Array variance_values =
      call.get_group_values("variance_coefficients", variance_coefficients);
  norm.allocate_gradients(norm.get_apply_mask());
  if (call.context.has_memory() && (inputs.output_mask & norm.get_apply_mask())) {
    if (norm.grad_inputs[kX] && !norm.can_read_dz(grad_residual))
      norm.reorder_grad_output(*norm.grad_inputs[kX]);
    // The preceding kernel is the caller's, and may write a per-element input.
    norm.apply(mean_values, variance_values, grad_residual, /*follows_finalize=*/false);
    norm.finalize_grad_alpha();
  }
  return std::tuple_cat(std::move(norm.grad_inputs));
}

// Adapts Function(inputs, config, extra...) to the positional arguments of its schema.
template <auto Function, class... Extra>
auto call_with_structs(Tensor grad_output, Tensor x, OptionalTensor residual, OptionalTensor saved,
                       bool has_output, int64_t output_mask, int64_t input_bias_dtype,
                       int64_t weight_dtype, int64_t bias_dtype, int64_t alpha_dtype,
                       bool has_single_alpha, int64_t groups, bool training, double eps,
                       double negative_slope, int64_t activation, bool activates_first,
                       OptionalTensor second_grad_output, OptionalTensor sample_scale,
                       Extra... extra) {
  const NormBackwardInputs inputs{std::move(grad_output),
                                  std::move(x),
                                  std::move(residual),
                                  std::move(saved),
                                  has_output,
                                  output_mask,
                                  input_bias_dtype,
                                  weight_dtype,
                                  bias_dtype,
                                  alpha_dtype,
                                  has_single_alpha,
                                  std::move(second_grad_output),
                                  std::move(sample_scale)};
  const NormConfig config{groups,
                          training,
                          eps,
                          negative_slope,
                          activation_from_code(activation, activates_first),
                          activates_first};
  return Function(inputs, config, extra...);
}

// Returns grad_output * scale, if `scale` is given, and a vector with a value for each sample and
// channel: the sum of grad_output * x, or with `takes_mean` the mean of grad_output.
std::tuple<OptionalTensor, Tensor> gate_reduce(Tensor grad_output, Tensor x, OptionalTensor scale,
                                               bool takes_mean) {
  const NormCall call(x, get_channel_count(x));
  OptionalTensor grad_x;
  if (scale) grad_x = call.empty_like_x("x", call.x.dtype);
  const Tensor sums = call.empty_vector(call.get_total_group_count(), call.x.dtype);
  NormLayoutBuilder builder = bind_gate_inputs(call, scale, {});
  Layout& layout = builder.add_input("grad_output", grad_output)
                       .add_output({})
                       .add_output(grad_x)
                       .reduce_by_channel();
  if (!call.context.has_memory()) return {grad_x, sums};
  const Partials partials =
      backend::run_map(layout, NormBackwardReduce<false>{}, call.compute_dtype,
                       Reductions::kKeepPartials, call.context);
  with_compute_type(call.compute_dtype, [&]<class A>(A) {
    const Array output{sums.data_ptr(), call.x.dtype};
    const GroupSums<A> op{partials.get_states<typename GroupSums<A>::Accumulator, A>(),
                          static_cast<double>(call.get_group_numel()),
                          takes_mean ? output : Array{}, takes_mean ? Array{} : output};
    backend::finalize(op, {partials.value_count, partials.partial_count}, call.context);
  });
  return {grad_x, sums};
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("gate_reduce", TORCH_BOX(&gate_reduce));
  m.impl("norm_backward", TORCH_BOX(&call_with_structs<norm_backward>));
  m.impl("norm_backward_reduce", TORCH_BOX(&call_with_structs<norm_backward_reduce>));
  m.impl("norm_backward_apply",
         TORCH_BOX((&call_with_structs<norm_backward_apply, OptionalTensor, Tensor, Tensor>)));
}

}  // namespace paddle_ops
