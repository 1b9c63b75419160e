#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "bindings/norm.h"

namespace paddle_ops {
namespace {

struct NormInputs {
  Tensor x;
  OptionalTensor residual, input_bias, weight, bias, alpha, sample_scale;
  OptionalTensor running_mean, running_var, num_batches_tracked;
};

// Uses the tiled transpose where that is profitable.
Tensor make_contiguous(const DeviceContext& context, const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  const Argument source(tensor);
  std::vector<int64_t> order(source.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  const Broadcast shape(source, order);
  Tensor copy = shape.empty(context, source.dtype);
  if (!context.has_memory()) return copy;
  const Argument target(copy);
  Layout layout = shape.make_layout();
  shape.bind_operand(layout, 0, source, source.data());
  shape.bind_operand(layout, 1, target, target.mutable_data());
  backend::reorder_inputs(layout, {1, 1}, context);
  return layout.operands[0].data == layout.operands[1].data ? copy
                                                            : torch::stable::copy_(copy, tensor);
}

// The forward phases. `inputs` must outlive the object.
class NormForward {
 public:
  NormForward(const NormInputs& inputs, const NormConfig& config)
      : call(inputs.x, config.groups, inputs.sample_scale),
        inputs_(inputs),
        parameters_{call.get_channel_values("input_bias", inputs.input_bias),
                    call.get_channel_values("weight", inputs.weight),
                    call.get_channel_values("bias", inputs.bias),
                    call.get_channel_values("alpha", inputs.alpha, /*may_be_single=*/true)},
        arguments_(call, config, parameters_, inputs.residual.has_value()) {}

  const NormCall call;

  RunningStatistics get_running_statistics(double momentum) const {
    const bool training = arguments_.config.training;
    const OptionalTensor &mean = inputs_.running_mean, &variance = inputs_.running_var;
    PADDLE_OPS_CHECK(!call.per_sample || !(mean || variance || inputs_.num_batches_tracked),
                     "groups is ", call.groups,
                     "; expected 0 if running_mean, running_var or num_batches_tracked is given");
    PADDLE_OPS_CHECK(training || mean.has_value() == variance.has_value(),
                     mean ? "running_var" : "running_mean",
                     " is None; expected both running statistics or neither if training is False");
    const auto get_values = [&](const char* name, const OptionalTensor& tensor) {
      return training ? call.get_mutable_channel_values(name, tensor)
                      : call.get_channel_values(name, tensor);
    };
    const double count = call.get_group_numel();
    return {get_values("running_mean", mean), get_values("running_var", variance),
            call.get_counter(inputs_.num_batches_tracked), momentum, count / (count - 1)};
  }

  // The statistics phase. It also copies the parameters to `saved` and updates `running`.
  void compute_statistics(const SavedValues& saved, const RunningStatistics& running) const {
    const NormConfig& config = arguments_.config;
    const NormParameters& parameters = arguments_.parameters;
    NormLayoutBuilder builder(call);
    Layout& layout = builder.add_input("x", inputs_.x).reduce_by_group();
    layout.is_reversed = true;
    const auto reduce = [&](const auto& pass) {
      return backend::run_map(layout, pass, call.compute_dtype, Reductions::kKeepPartials,
                              call.context);
    };
    Partials partials;
    if (config.activates_first || parameters.input_bias.data) {
      const bool first = config.activates_first;
      builder.add_per_channel(parameters.input_bias, 0)
          .add_per_channel(first ? parameters.alpha : Array{}, first ? config.negative_slope : 1);
      partials = reduce(ActivatedStatistics{{}, first ? config.activation : Activation{}});
    } else {
      partials = reduce(Statistics{});
    }
    const int64_t group_count = call.get_total_group_count();
    const int64_t values_per_group = partials.value_count / group_count;
    with_compute_type(call.compute_dtype, [&]<class A>(A) {
      const FinalizeStatistics<A> op{partials.get_states<Variance, A>(),
                                     values_per_group,
                                     static_cast<double>(call.get_group_numel()),
                                     {static_cast<A*>(saved.mean.data), group_count},
                                     running,
                                     arguments_.cancelled_input_bias,
                                     call.channels};
      backend::finalize(op, {group_count, partials.partial_count, values_per_group},
                        make_parameter_copy<A>(saved), {call.channels, 1}, call.context);
    });
  }

  // Copies the given statistics and the parameters to `saved`.
  void save_values(const SavedValues& saved, Array mean, Array variance) const {
    const int64_t group_count = call.get_total_group_count();
    with_compute_type(call.compute_dtype, [&]<class A>(A) {
      const SaveGivenValues<A> op{mean,
                                  variance,
                                  arguments_.cancelled_input_bias,
                                  {static_cast<A*>(saved.mean.data), group_count},
                                  make_parameter_copy<A>(saved)};
      backend::finalize(op, {std::max(group_count, call.channels), 1}, call.context);
    });
  }

  // Checks the remaining operands of the apply phase, so call it before any mutation.
  NormLayoutBuilder bind_apply_operands(Array mean, Array variance, const Tensor& out) const {
    NormLayoutBuilder builder = arguments_.bind_inputs(call, mean, variance);
    if (inputs_.residual) builder.add_input("residual", *inputs_.residual);
    builder.add_output(out);
    return builder;
  }

  // The apply phase.
  void apply(Layout& layout, bool follows_finalize) const {
    fit_to_pattern(layout);
    layout.follows_finalize = follows_finalize;
    arguments_.with_pass<Normalize>(inputs_.residual.has_value(), [&](const auto& pass) {
      run_map(layout, pass, call.compute_dtype, call.context);
    });
  }

 private:
  template <class A>
  SaveParameters<A> make_parameter_copy(const SavedValues& saved) const {
    return {{parameters_.input_bias, parameters_.weight, parameters_.bias, parameters_.alpha},
            static_cast<A*>(saved.parameters.input_bias.data),
            call.channels};
  }

  const NormInputs& inputs_;
  const NormParameters parameters_;  // includes a cancelled input_bias
  const NormPassArguments arguments_;
};

// In training, computes x's statistics and updates the running ones. Otherwise it uses the running
// statistics, or skips the normalization if they are None. Returns the output, in x's memory order
// unless `contiguous` is set, and `saved` for norm_backward, in training or with `saves_values`.
std::tuple<Tensor, OptionalTensor> norm_forward(
    Tensor x, OptionalTensor residual, OptionalTensor input_bias, OptionalTensor weight,
    OptionalTensor bias, OptionalTensor alpha, OptionalTensor sample_scale,
    OptionalTensor running_mean, OptionalTensor running_var, OptionalTensor num_batches_tracked,
    double momentum, bool saves_values, int64_t dtype, bool contiguous, int64_t groups,
    bool training, double eps, double negative_slope, int64_t activation, bool activates_first) {
  const NormInputs inputs{std::move(x),
                          std::move(residual),
                          std::move(input_bias),
                          std::move(weight),
                          std::move(bias),
                          std::move(alpha),
                          std::move(sample_scale),
                          std::move(running_mean),
                          std::move(running_var),
                          std::move(num_batches_tracked)};
  const NormForward norm(inputs,
                         {groups, training, eps, negative_slope,
                          activation_from_code(activation, activates_first), activates_first});
  const NormCall& call = norm.call;
  const RunningStatistics running = norm.get_running_statistics(momentum);
  const Tensor out = call.empty_like_x("the output", dtype_from_code(dtype));
  OptionalTensor saved;
  if (training || saves_values) saved = call.empty_saved_values();
  const SavedValues values = call.split_saved_values(saved);
  NormLayoutBuilder operands = training
                                   ? norm.bind_apply_operands(values.mean, values.variance, out)
                                   : norm.bind_apply_operands(running.mean, running.variance, out);
  if (call.context.has_memory()) {
    if (training)
      norm.compute_statistics(values, running);
    else if (saved)
      norm.save_values(values, running.mean, running.variance);
    norm.apply(operands.get_layout(), /*follows_finalize=*/saved.has_value());
  }
  return {contiguous ? make_contiguous(call.context, out) : out, saved};
}

// The statistics phase of a norm in training. Returns a vector in the format of `saved`.
Tensor norm_statistics(Tensor x, OptionalTensor input_bias, OptionalTensor alpha, int64_t groups,
                       double negative_slope, int64_t activation, bool activates_first) {
  const NormInputs inputs{
      .x = std::move(x), .input_bias = std::move(input_bias), .alpha = std::move(alpha)};
  const NormForward norm(inputs,
                         {groups, /*training=*/true, /*eps=*/0, negative_slope,
                          activation_from_code(activation, activates_first), activates_first});
  const Tensor saved = norm.call.empty_saved_values();
  if (norm.call.context.has_memory())
    norm.compute_statistics(norm.call.split_saved_values(saved), {});
  return saved;
}

// The apply phase of a norm in training, with a given mean and biased variance for each group.
// Returns the same results as norm_forward.
std::tuple<Tensor, Tensor> norm_apply(Tensor x, OptionalTensor residual, OptionalTensor input_bias,
                                      OptionalTensor weight, OptionalTensor bias,
                                      OptionalTensor alpha, OptionalTensor sample_scale,
                                      Tensor mean, Tensor variance, int64_t dtype, bool contiguous,
                                      int64_t groups, double eps, double negative_slope,
                                      int64_t activation, bool activates_first) {
  const NormInputs inputs{std::move(x),           std::move(residual), std::move(input_bias),
                          std::move(weight),      std::move(bias),     std::move(alpha),
                          std::move(sample_scale)};
  const NormForward norm(inputs,
                         {groups, /*training=*/true, eps, negative_slope,
                          activation_from_code(activation, activates_first), activates_first});
  const NormCall& call = norm.call;
  const Array given_mean = call.get_group_values("mean", mean);
  const Array given_variance = call.get_group_values("variance", variance);
  const Tensor out = call.empty_like_x("the output", dtype_from_code(dtype));
  const Tensor saved = call.empty_saved_values();
  const SavedValues values = call.split_saved_values(saved);
  NormLayoutBuilder operands = norm.bind_apply_operands(values.mean, values.variance, out);
  if (call.context.has_memory()) {
    norm.save_values(values, given_mean, given_variance);
    norm.apply(operands.get_layout(), /*follows_finalize=*/true);
  }
  return {contiguous ? make_contiguous(call.context, out) : out, saved};
}

// Returns x * scale + shift + residual, for vectors with a value for each sample and channel.
Tensor gate_forward(Tensor x, OptionalTensor scale, OptionalTensor shift, OptionalTensor residual) {
  const NormCall call(x, get_channel_count(x));
  const Tensor out = call.empty_like_x("the output", call.x.dtype);
  NormLayoutBuilder builder = bind_gate_inputs(call, scale, shift);
  if (residual) builder.add_input("residual", *residual);
  Layout& layout = builder.add_output(out).get_layout();
  if (!call.context.has_memory()) return out;
  fit_to_pattern(layout);
  if (residual)
    run_map(layout, Normalize<false, PerElement>{}, call.compute_dtype, call.context);
  else
    run_map(layout, Normalize<false>{}, call.compute_dtype, call.context);
  return out;
}

Tensor contiguous(Tensor x) { return make_contiguous(DeviceContext(x), x); }

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("norm_forward", TORCH_BOX(&norm_forward));
  m.impl("norm_statistics", TORCH_BOX(&norm_statistics));
  m.impl("gate_forward", TORCH_BOX(&gate_forward));
  m.impl("contiguous", TORCH_BOX(&contiguous));
  m.impl("norm_apply", TORCH_BOX(&norm_apply));
}

}  // namespace paddle_ops
