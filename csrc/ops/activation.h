// The activations that a norm can fuse. The kind is a run-time value, so a new one adds no kernel
// instantiation: only an enumerator, and a row of activation_formulas.h in with_formula().
#pragma once

#include "ops/activation_formulas.h"
#include "ops/prelu.h"

namespace paddle_ops {

// Python passes these codes as `activation`.
enum class ActivationKind : uint8_t {
  kPrelu,  // with a constant slope also LeakyReLU, and with slope 1 the identity
  kRelu,   // unlike a PReLU with slope 0, maps -inf to 0 and propagates the gradient at NaN
  kRelu6,
  kHardswish,
  kSilu,
  kGelu,
  kTanhGelu,
  kElu,
  kCount,
};

// Variant 0 is PReLU and ReLU, and each later kind is a variant of its own.
constexpr int kActivationVariantCount = static_cast<int>(ActivationKind::kCount) - 1;

template <class Body>
LANE_FN auto with_formula(int variant, Body body) {
  switch (static_cast<ActivationKind>(variant + 1)) {
    case ActivationKind::kRelu6:
      return body(Relu6{});
    case ActivationKind::kHardswish:
      return body(Hardswish{});
    case ActivationKind::kSilu:
      return body(Silu{});
    case ActivationKind::kGelu:
      return body(Gelu{});
    case ActivationKind::kTanhGelu:
      return body(TanhGelu{});
    default:
      return body(Elu{});
  }
}

template <class V>
LANE_FN V apply_formula(int variant, V z, V alpha) {
  return with_formula(variant, [&](auto formula) INLINED { return formula.forward(z, alpha); });
}

template <class V>
LANE_FN V differentiate_formula(int variant, V grad_output, V z, V alpha) {
  return with_formula(
      variant, [&](auto formula) INLINED { return formula.backward(grad_output, z, alpha); });
}

// One copy serves every loop that does not know the variant at compile time.
template <class V>
OUT_OF_LINE_FN V apply_any_formula(int variant, V z, V alpha) {
  return apply_formula(variant, z, alpha);
}

template <class V>
OUT_OF_LINE_FN V differentiate_any_formula(int variant, V grad_output, V z, V alpha) {
  return differentiate_formula(variant, grad_output, z, alpha);
}

struct Activation {
  ActivationKind kind = ActivationKind::kPrelu;

  constexpr int get_variant() const { return std::max(static_cast<int>(kind) - 1, 0); }

  // Variant is get_variant(), or kRunTimeVariant.
  template <int Variant, class V>
  LANE_FN V forward(V z, V alpha) const {
    if constexpr (Variant > 0) return apply_formula(Variant, z, alpha);
    if (kind != ActivationKind::kPrelu) {
      if (needs_call<Variant>()) return apply_any_formula(get_variant(), z, alpha);
      return z <= 0 ? V{} : z;
    }
    return Prelu{}.forward(MathPolicy<false, false>{}, z, alpha);
  }

  // Returns the gradients of z and of a PReLU's alpha.
  template <int Variant, class V>
  LANE_FN Values<V, 2> backward(V grad_output, V z, V alpha) const {
    if constexpr (Variant > 0) return {differentiate_formula(Variant, grad_output, z, alpha)};
    if (needs_call<Variant>())
      return {differentiate_any_formula(get_variant(), grad_output, z, alpha)};
    Values<V, 2> grad_inputs = Prelu{}.backward(MathPolicy<false, false>{}, grad_output, z, alpha);
    if (kind != ActivationKind::kPrelu) grad_inputs.at[0] = z <= 0 ? V{} : grad_output;
    return grad_inputs;
  }

  // Returns true if z's gradient is either grad_output or 0, and so is exact in grad_output's
  // dtype.
  bool has_binary_derivative() const {
    return kind == ActivationKind::kRelu || kind == ActivationKind::kRelu6;
  }

 private:
  template <int Variant>
  LANE_FN bool needs_call() const {
    return Variant == kRunTimeVariant && __builtin_expect(kind > ActivationKind::kRelu, false);
  }
};

}  // namespace paddle_ops
