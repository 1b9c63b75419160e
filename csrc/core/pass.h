// A pass is one iteration of a map loop over its operands. It declares each operand's role and
// defines
//   apply(policy, inputs...) -> Values<V, outputs>
// A *slot* is an operand's index; inputs precede outputs.
#pragma once

#include <bit>

#include "core/accumulator.h"
#include "core/layout.h"

namespace paddle_ops {

// An input or output that is accessed once for each element.
struct PerElement {};

// An input that a loop loads once for all the elements that share a value.
struct BroadcastInput {};

// An input or output with one bit per element, dense in iteration order. Nonzero values store 1.
struct BitMask {};

// Reduced<Accumulator>, in accumulator.h, is an output with one value for many elements.

template <class... Role>
struct Operands {};

// A pass's operand roles, as bit masks of slots.
struct Roles {
  int inputs, outputs;
  unsigned broadcast, bit_masks, reduced;

  constexpr int get_slot_count() const { return inputs + outputs; }
  constexpr unsigned get_input_slots() const { return (1u << inputs) - 1; }
  constexpr unsigned get_per_element_slots() const {
    return (1u << get_slot_count()) - 1 & ~(broadcast | bit_masks | reduced);
  }
  constexpr unsigned get_full_size_slots() const { return get_per_element_slots() | bit_masks; }
};

constexpr unsigned make_mask(std::initializer_list<bool> flags) {
  unsigned mask = 0, bit = 1;
  for (const bool flag : flags) mask |= flag * bit, bit *= 2;
  return mask;
}

// Limited by the CPU's buffer for each full-size operand, and by CUDA's shared memory for the rest.
constexpr int kMaxFullSizeOperands = 10, kMaxBroadcastInputs = 10, kMaxStateWidth = 6;

template <class Inputs, class Outputs>
struct Pass;

template <class... In, class... Out>
struct Pass<Operands<In...>, Operands<Out...>> {
  static constexpr int kInputs = sizeof...(In), kOutputs = sizeof...(Out);
  static constexpr unsigned kBroadcastSlots = make_mask({std::is_same_v<In, BroadcastInput>...});
  static constexpr unsigned kBitMaskSlots =
      make_mask({std::is_same_v<In, BitMask>..., std::is_same_v<Out, BitMask>...});
  static constexpr unsigned kReducedSlots = make_mask({kStateWidth<Out> != 0 ...}) << kInputs;
  static constexpr unsigned kSummedSlots =
      make_mask({std::is_same_v<Out, Reduced<SumAccumulator>>...}) << kInputs;
  static constexpr Roles get_roles() {
    return {kInputs, kOutputs, kBroadcastSlots, kBitMaskSlots, kReducedSlots};
  }
  using Reduction = JointAccumulator<Out...>;

  static_assert(kInputs + kOutputs <= kMaxOperands, "a pass has at most 16 operands");
  static_assert(kInputs + kOutputs - std::popcount(kBroadcastSlots | kReducedSlots) <=
                    kMaxFullSizeOperands,
                "a pass has at most 10 operands that are PerElement or BitMask");
  static_assert(std::popcount(kBroadcastSlots) <= kMaxBroadcastInputs,
                "a pass has at most 10 broadcast inputs");
  static_assert(Reduction::kWidth <= kMaxStateWidth,
                "a pass's states have at most 6 values in all");
  static_assert(((kStateWidth<In> == 0) && ...), "only an output can be reduced");
  static_assert(!(std::is_same_v<Out, BroadcastInput> || ...),
                "only an input can be a BroadcastInput");

  // A pass may redefine these.
  static constexpr bool kIntegers = false;     // the operands are integers
  static constexpr bool kHasFastPath = false;  // the pass defines is_fast_path_input(inputs...)
  // The pass defines prepare(broadcast inputs...), which modifies them by reference once per load.
  static constexpr bool kHasPrepare = false;
  // With more than 1, the pass defines get_variant(), which selects a formula for the whole call.
  static constexpr int kVariantCount = 1;
};

constexpr int kRunTimeVariant = -1;

// ApproximateMath is set when every per-element operand is a half type. FastPath guarantees
// is_fast_path_input(inputs...), so that a pass can skip special cases; the result must not differ.
// Variant is get_variant(), if the loop has already branched on it.
template <bool ApproximateMath, bool FastPath, int Variant = kRunTimeVariant>
struct MathPolicy {
  static constexpr int kVariant = Variant;
};

// Calls body(values[k]...) for the set bits k of Mask.
template <unsigned Mask, class V, class Body, class... Selected>
LANE_FN auto unpack(V* values, Body body, Selected&... selected) {
  if constexpr (Mask == 0)
    return body(selected...);
  else if constexpr (Mask & 1)
    return unpack<Mask / 2>(values + 1, body, selected..., *values);
  else
    return unpack<Mask / 2>(values + 1, body, selected...);
}

template <class P, class A, class V>
LANE_FN auto apply_pass(const P& pass, A policy, const V* in) {
  return unpack<(1u << P::kInputs) - 1>(
      in, [&](auto... inputs) INLINED { return pass.apply(policy, inputs...); });
}

template <class P, class V>
LANE_FN auto are_fast_path_inputs(const V* in) {
  return unpack<(1u << P::kInputs) - 1>(
      in, [](auto... inputs) INLINED { return P::is_fast_path_input(inputs...); });
}

template <class P, class V>
LANE_FN void prepare_broadcast_inputs(const P& pass, V* in) {
  if constexpr (P::kHasPrepare)
    unpack<P::kBroadcastSlots>(in, [&](auto&... broadcast) INLINED { pass.prepare(broadcast...); });
}

// The dtype of a loop's loads and stores: the per-element operands' common dtype, if they have one,
// or else the compute dtype.
inline DType get_io_dtype(const Layout& layout, Roles roles, DType compute_dtype) {
  DType common = DType::Bit;
  for (int slot = 0; slot < roles.get_slot_count(); ++slot) {
    const Operand& operand = layout.operands[slot];
    const bool is_unused = slot >= roles.inputs && !operand.data;
    if (!has_bit(roles.get_per_element_slots(), slot) || is_unused) continue;
    if (common != DType::Bit && common != operand.dtype) return compute_dtype;
    common = operand.dtype;
  }
  return get_compute_dtype(common) == compute_dtype ? common : compute_dtype;
}

// Calls body(T{}) with the C++ type of the pass's loads and stores.
template <class P, class Body>
void with_io_type(const Layout& layout, DType compute_dtype, Body body) {
  if constexpr (P::kIntegers)
    with_integer_type(compute_dtype, body);
  else
    with_float_type(get_io_dtype(layout, P::get_roles(), compute_dtype), body);
}

// The slot mask of the reduced outputs that have a data pointer.
inline unsigned get_requested_reductions(const Layout& layout, Roles roles) {
  unsigned requested_slots = 0;
  for (int slot = roles.inputs; slot < roles.get_slot_count(); ++slot)
    requested_slots |= (layout.operands[slot].data != nullptr) << slot;
  return requested_slots & roles.reduced;
}

}  // namespace paddle_ops
