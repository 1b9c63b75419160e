// The passes of a batch or group norm with a fused activation. A *normalization group* is the set
// of elements that share a mean and a variance; `input_bias` is the bias of the preceding layer.
//
//   activation last    y = activation(norm(x + input_bias) * sample_scale + residual)
//   activation first   y = norm(activation(x + input_bias)), for a PReLU or ReLU
//
// norm(u) is (u - mean) * weight / sqrt(variance + eps) + bias. Backward recomputes every value
// with the same operations, so it takes the same activation branch as forward.
#pragma once

#include "ops/activation.h"
#include "ops/variance.h"

namespace paddle_ops {

struct Statistics : Pass<Operands<PerElement>, Operands<Reduced<Variance>>> {
  template <class A, class V>
  LANE_FN Values<V, 1> apply(A, V x) const {
    return {x};
  }
};

struct ActivatedStatistics
    : Pass<Operands<PerElement, BroadcastInput, BroadcastInput>, Operands<Reduced<Variance>>> {
  Activation activation;

  template <class A, class V>
  LANE_FN Values<V, 1> apply(A, V x, V input_bias, V alpha) const {
    return {activation.forward<0>(x + input_bias, alpha)};
  }
};

// The base of the remaining passes. Their inputs are x, input_bias, alpha, mean, variance, weight,
// bias and sample_scale, followed by More, which ends with the optional residual.
template <bool ActivatesFirst, class Outputs, class... More>
struct NormPass
    : Pass<Operands<PerElement, BroadcastInput, BroadcastInput, BroadcastInput, BroadcastInput,
                    BroadcastInput, BroadcastInput, BroadcastInput, More...>,
           Outputs> {
  static constexpr bool kHasPrepare = true;
  static constexpr int kVariantCount = ActivatesFirst ? 1 : kActivationVariantCount;
  Activation activation;
  double eps;
  bool has_output = false;  // backward's residual slot contains the output

  LANE_FN int get_variant() const { return activation.get_variant(); }

  // Folds the inverse standard deviation and sample_scale into `weight` and `bias`, and input_bias
  // into `mean` unless the activation comes first.
  template <class V, class... Rest>
  LANE_FN void prepare(V& input_bias, V&, V& mean, V& variance, V& weight, V& bias, V& sample_scale,
                       Rest&...) const {
    weight *= reciprocal_square_root(variance + splat<V>(eps)) * sample_scale;
    bias *= sample_scale;
    if constexpr (!ActivatesFirst) mean -= input_bias;
  }

 protected:
  template <class V>
  LANE_FN V center(V x, V input_bias, V alpha, V mean) const {
    return (ActivatesFirst ? activation.forward<0>(x + input_bias, alpha) : x) - mean;
  }

  template <class V, class... Residual>
  static LANE_FN V normalize(V centered, V scale, V bias, Residual... residual) {
    return (mul_add(centered, scale, bias) + ... + residual);
  }

  // Returns the gradients of the norm's result z and of a following activation's alpha.
  template <class A, class V, class... Residual>
  LANE_FN Values<V, 2> backward_activation(A, V grad_output, V centered, V scale, V bias, V alpha,
                                           Residual... residual) const {
    if constexpr (ActivatesFirst) {
      return {grad_output, V{}};
    } else {
      V z = normalize(centered, scale, bias, residual...);
      ((z = has_output ? residual : z), ...);
      return activation.backward<A::kVariant>(grad_output, z, alpha);
    }
  }

  // Returns the outputs of the backward reduction.
  template <class A, class V, class... Residual>
  LANE_FN Values<V, 5> compute_reduce_terms(A policy, V grad_output, V centered, V scale, V bias,
                                            V alpha, Residual... residual) const {
    const auto grad_inputs =
        backward_activation(policy, grad_output, centered, scale, bias, alpha, residual...);
    const V dz = grad_inputs.at[0];
    return {dz, scale * dz, dz, dz * centered, grad_inputs.at[1]};
  }
};

template <bool ActivatesFirst, class... Residual>
struct Normalize : NormPass<ActivatesFirst, Operands<PerElement>, Residual...> {
  template <class A, class V, class... Rest>
  LANE_FN Values<V, 1> apply(A, V x, V input_bias, V alpha, V mean, V, V scale, V bias, V,
                             Rest... residual) const {
    const V z = this->normalize(this->center(x, input_bias, alpha, mean), scale, bias, residual...);
    if constexpr (ActivatesFirst)
      return {z};
    else
      return {this->activation.template forward<A::kVariant>(z, alpha)};
  }
};

// The backward reduction, whose next input is grad_output. It writes dz, which is the residual's
// gradient, and the dx for fixed statistics. It sums dz, dz * centered, and the gradient of an
// alpha that follows the norm.
using NormBackwardReduceOutputs = Operands<PerElement, PerElement, Reduced<SumAccumulator>,
                                           Reduced<SumAccumulator>, Reduced<SumAccumulator>>;

template <bool ActivatesFirst, class... Residual>
struct NormBackwardReduce
    : NormPass<ActivatesFirst, NormBackwardReduceOutputs, PerElement, Residual...> {
  template <class A, class V, class... Rest>
  LANE_FN Values<V, 5> apply(A policy, V x, V input_bias, V alpha, V mean, V, V scale, V bias, V,
                             V grad_output, Rest... residual) const {
    const V centered = this->center(x, input_bias, alpha, mean);
    return this->compute_reduce_terms(policy, grad_output, centered, scale, bias, alpha,
                                      residual...);
  }
};

// The backward reduction for an output with two users. It adds their gradients as it loads them.
template <class... Residual>
struct NormBackwardReduceTwoGrads
    : NormPass<false, NormBackwardReduceOutputs, PerElement, PerElement, Residual...> {
  template <class A, class V, class... Rest>
  LANE_FN Values<V, 5> apply(A policy, V x, V input_bias, V alpha, V mean, V, V scale, V bias, V,
                             V grad_output, V second_grad_output, Rest... residual) const {
    const V centered = this->center(x, input_bias, alpha, mean);
    return this->compute_reduce_terms(policy, grad_output + second_grad_output, centered, scale,
                                      bias, alpha, residual...);
  }
};

// The backward apply pass, whose next inputs are grad_output and the group's two gradient
// coefficients: the gradient through the mean, and the gradient through the variance per unit of
// `centered`. It writes dx, and sums the gradients of input_bias and of an alpha before the norm.
using NormBackwardApplyOutputs =
    Operands<PerElement, Reduced<SumAccumulator>, Reduced<SumAccumulator>>;

template <bool ActivatesFirst, class... Residual>
struct NormBackwardApply : NormPass<ActivatesFirst, NormBackwardApplyOutputs, PerElement,
                                    BroadcastInput, BroadcastInput, Residual...> {
  template <class A, class V, class... Rest>
  LANE_FN Values<V, 3> apply(A policy, V x, V input_bias, V alpha, V mean, V, V scale, V bias, V,
                             V grad_output, V mean_coefficient, V variance_coefficient,
                             Rest... residual) const {
    const V centered = this->center(x, input_bias, alpha, mean);
    const V dz =
        this->backward_activation(policy, grad_output, centered, scale, bias, alpha, residual...)
            .at[0];
    // Fixed statistics have a coefficient of 0, and a non-finite x must not reach its gradient.
    const V factor = ActivatesFirst ? (variance_coefficient == 0 ? V{} : centered) : centered;
    const V du = mul_add(factor, variance_coefficient, mul_add(scale, dz, mean_coefficient));
    if constexpr (!ActivatesFirst) return {du, du, V{}};
    const auto grad_inputs = this->activation.template backward<0>(du, x + input_bias, alpha);
    return {grad_inputs.at[0], grad_inputs.at[0], grad_inputs.at[1]};
  }
};

}  // namespace paddle_ops
