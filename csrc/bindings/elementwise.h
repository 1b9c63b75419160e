// Runs an elementwise functor on tensors, and chooses each pass's broadcast inputs.
#pragma once

#include "bindings/passes.h"
#include "core/elementwise.h"

namespace paddle_ops {

template <int N>
using Gradients = std::array<OptionalTensor, N>;

// Writes to `out` if it is given; `out` must have the result's shape.
template <class F>
Tensor run_forward(const F& functor, const std::array<Argument, F::kInputs>& inputs, DType dtype,
                   OptionalTensor out = {}) {
  const MapCall call(inputs, dtype, F::kIntegers);
  if (out) call.check_result_shape("out", *out);
  const auto run_with_broadcast = [&]<unsigned BroadcastSlots>() {
    return *std::move(run_pass(call, Forward<F, BroadcastSlots>{{{}, functor}},
                               {out ? Output::into(*out) : Output::result()})[0]);
  };
  // An x or y with few elements also becomes a broadcast input.
  if constexpr (F::kAnyInputBroadcasts && F::kInputs == 3) {
    const auto is_small = [&](int k) {
      return !call.shape.is_full(inputs[k]) &&
             call.can_reduce_together(F::kParameterSlots | 1u << k);
    };
    if (is_small(0)) return run_with_broadcast.template operator()<F::kParameterSlots | 1u>();
    if (is_small(1)) return run_with_broadcast.template operator()<F::kParameterSlots | 2u>();
  }
  if constexpr (std::has_single_bit(F::kParameterSlots)) {
    if (call.are_full_size(F::kParameterSlots, dtype))
      return run_with_broadcast.template operator()<0>();
  }
  return run_with_broadcast.template operator()<F::kParameterSlots>();
}

// Returns the gradient of each input whose bit is set in `output_mask`; grad_output is the last of
// `inputs`. One pass suffices, unless the broadcast inputs together vary along too many axes.
template <class F>
Gradients<F::kInputs> run_backward(const F& functor,
                                   const std::array<Argument, F::kInputs + 1>& inputs,
                                   int64_t output_mask) {
  constexpr int N = F::kInputs;
  const Argument& grad_output = inputs[N];
  const MapCall call(inputs, grad_output.dtype, F::kIntegers);
  call.check_result_shape("grad_output", grad_output);
  PADDLE_OPS_CHECK(output_mask >= 0 && output_mask < 1 << N, "output_mask is ", output_mask,
                   "; expected 0 to ", (1 << N) - 1);
  unsigned pending = output_mask, broadcast = 0;
  for (int k = 0; k < N; ++k) {
    if (!has_bit(pending, k)) continue;
    PADDLE_OPS_CHECK(inputs[k].tensor || inputs[k].is_placeholder,
                     "output_mask requests the gradient of input ", k, ", which is a number");
    broadcast |= !call.shape.is_full(inputs[k]) << k;
  }
  PADDLE_OPS_CHECK(F::kAnyInputBroadcasts || !(broadcast & ~F::kParameterSlots), "input ",
                   std::countr_zero(broadcast & ~F::kParameterSlots),
                   " is broadcast; expected the result's shape ", call.shape.sizes());

  Gradients<N> gradients;
  const auto run_with_broadcast = [&]<unsigned BroadcastSlots>() {
    const unsigned current_mask = pending & (BroadcastSlots | ~broadcast);
    std::array<Output, N> outputs;
    for (int k = 0; k < N; ++k) outputs[k] = Output::like(inputs[k], has_bit(current_mask, k));
    Gradients<N> results = run_pass(call, Backward<F, BroadcastSlots>{{{}, functor}}, outputs);
    for (int k = 0; k < N; ++k) {
      if (has_bit(current_mask, k)) gradients[k] = std::move(results[k]);
    }
    pending &= ~current_mask;
  };
  // Tries pairs of inputs first, then single inputs. All inputs together would span every axis.
  const auto try_run_with_broadcast = [&]<unsigned BroadcastSlots>(int count) {
    if constexpr (BroadcastSlots > 0 && std::popcount(BroadcastSlots) <= 2) {
      if (std::popcount(BroadcastSlots) != count ||
          (pending & broadcast & BroadcastSlots) != BroadcastSlots)
        return;
      if (count == 1 || call.can_reduce_together(BroadcastSlots))
        run_with_broadcast.template operator()<BroadcastSlots>();
    }
  };
  if constexpr (F::kAnyInputBroadcasts) {
    [&]<unsigned... BroadcastSlots>(std::integer_sequence<unsigned, BroadcastSlots...>) {
      for (const int count : {2, 1})
        (try_run_with_broadcast.template operator()<BroadcastSlots>(count), ...);
    }(std::make_integer_sequence<unsigned, (1u << N) - 1>{});
  }
  if constexpr (std::has_single_bit(F::kParameterSlots)) {
    if (pending && call.are_full_size(F::kParameterSlots, grad_output.dtype))
      run_with_broadcast.template operator()<0>();
  }
  if (pending) run_with_broadcast.template operator()<F::kParameterSlots>();
  return gradients;
}

}  // namespace paddle_ops
