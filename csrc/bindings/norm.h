// The configuration and operands that a norm's forward and backward bindings share.
#pragma once

#include "bindings/passes.h"
#include "ops/norm_finalize.h"
#include "tensors/norm_call.h"

namespace paddle_ops {

struct NormConfig {
  int64_t groups;  // 0 for a batch norm
  bool training;
  double eps;
  double negative_slope;  // a PReLU's slope if alpha is None; 1 for no activation
  Activation activation;
  bool activates_first;
};

// `is_linear` admits only PReLU and ReLU.
inline Activation activation_from_code(int64_t code, bool is_linear) {
  const int64_t count =
      static_cast<int64_t>(is_linear ? ActivationKind::kRelu6 : ActivationKind::kCount);
  PADDLE_OPS_CHECK(code >= 0 && code < count, "activation is ", code, "; expected 0 to ",
                   count - 1);
  return {static_cast<ActivationKind>(code)};
}

// For the ops that scale each channel of each sample. They reuse the norm's instantiated passes,
// with the statistics and the activation of an identity.
inline int64_t get_channel_count(const Tensor& x) { return x.dim() < 2 ? 1 : x.size(1); }

inline NormLayoutBuilder bind_gate_inputs(const NormCall& call, const OptionalTensor& scale,
                                          const OptionalTensor& shift) {
  NormLayoutBuilder builder(call);
  builder.add_input("x", *call.x.tensor)
      .add_per_channel({}, 0)
      .add_per_channel({}, 1)
      .add_per_group({}, 0)
      .add_per_group({}, 1)
      .add_per_group(scale ? call.get_group_values("scale", *scale) : Array{}, 1)
      .add_per_group(shift ? call.get_group_values("shift", *shift) : Array{}, -0.0)
      .add_per_sample({}, 1);
  return builder;
}

// The configuration and per-channel inputs of the passes.
struct NormPassArguments {
  NormConfig config;
  NormParameters parameters;
  // In training, an input_bias that is constant over each group only shifts the mean. The passes
  // and the saved mean then omit it, and it is here instead of in `parameters`.
  Array cancelled_input_bias;
  bool has_output = false;  // see NormPass

  NormPassArguments(const NormCall& call, const NormConfig& config,
                    const NormParameters& parameters, bool has_residual)
      : config(config), parameters(parameters) {
    PADDLE_OPS_CHECK(config.training || !call.per_sample, "groups is ", config.groups,
                     "; expected 0 if training is False");
    PADDLE_OPS_CHECK(
        !config.activates_first || !(has_residual || call.has_sample_scale),
        "activates_first is True; expected False if residual or sample_scale is given");
    if (cancels_input_bias(call, config))
      std::swap(this->parameters.input_bias, cancelled_input_bias);
  }

  static bool cancels_input_bias(const NormCall& call, const NormConfig& config) {
    return config.training && !config.activates_first && call.channels_per_group == 1;
  }

  // Binds the inputs that every NormPass begins with. Null statistics skip the normalization.
  NormLayoutBuilder bind_inputs(const NormCall& call, Array mean, Array variance) const {
    NormLayoutBuilder builder(call);
    builder.add_input("x", *call.x.tensor)
        .add_per_channel(parameters.input_bias, 0)
        .add_per_channel(parameters.alpha, config.negative_slope)
        .add_per_group(mean, 0)
        .add_per_group(variance, 1)
        .add_per_channel(parameters.weight, 1)
        .add_per_channel(parameters.bias, -0.0)
        .add_per_sample(call.sample_scale, 1);
    return builder;
  }

  template <class P>
  P make_pass() const {
    P pass{};
    pass.activation = config.activation, pass.eps = config.eps, pass.has_output = has_output;
    return pass;
  }

  // Calls body(pass) with the instantiation of P for `activates_first` and `has_residual`.
  template <template <bool, class...> class P, class Body>
  void with_pass(bool has_residual, Body body) const {
    if (config.activates_first) return body(make_pass<P<true>>());
    has_residual ? body(make_pass<P<false, PerElement>>()) : body(make_pass<P<false>>());
  }
};

}  // namespace paddle_ops
