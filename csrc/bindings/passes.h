// Runs a pass on tensors.
#pragma once

#include <array>

#include "bindings/backend.h"
#include "tensors/map_call.h"

namespace paddle_ops {

// Runs a pass and finalizes it: every reduced operand of the layout receives its result.
template <class P>
void run_map(Layout& layout, const P& pass, DType compute_dtype, const LaunchContext& context) {
  const Partials partials =
      backend::run_map(layout, pass, compute_dtype, Reductions::kWriteOutputs, context);
  if constexpr (P::kReducedSlots != 0) {
    if (!partials.memory) return;
    with_compute_type(compute_dtype, [&]<class A>(A) {
      backend::finalize(WriteOutputs<P, A>(partials, layout),
                        {partials.value_count, partials.partial_count}, context);
    });
  }
}

// Returns the number of chunks for FirstStageOp, or 1 if a single stage suffices.
inline int64_t get_first_stage_chunk_count(FinalizeExtent extent) {
  constexpr int64_t kTermsPerChunk = 1024, kMinChunkCount = 8, kMaxChunkCount = 1024;
  const int64_t chunk_count =
      std::min({extent.inputs_per_value * extent.partial_count / kTermsPerChunk,
                extent.inputs_per_value, kMaxChunkCount});
  return chunk_count < kMinChunkCount ? 1 : chunk_count;
}

// finalize() for any inputs_per_value.
template <class FinalizeOp>
void finalize_in_stages(const FinalizeOp& op, FinalizeExtent extent, const LaunchContext& context) {
  using R = typename FinalizeOp::Accumulator;
  const int64_t count = get_first_stage_chunk_count(extent),
                chunk_size = ceil_div(extent.inputs_per_value, count);
  if (count == 1) return backend::finalize(op, extent, context);
  const Partials chunks{
      context.allocate_workspace(sizeof(double) * R::kWidth * count * extent.value_count), count,
      extent.value_count};
  backend::finalize(
      FirstStageOp<FinalizeOp>{op, extent, chunk_size, chunks.get_states<R, double>()},
      {count * extent.value_count, extent.partial_count, chunk_size}, context);
  backend::finalize(SecondStageOp<FinalizeOp>{op, chunks.get_states<R, double>()},
                    {extent.value_count, count}, context);
}

// Sums `terms`, a dense tensor in the compute dtype, into a one-element tensor.
inline Tensor sum_to_scalar(const MapCall& call, const Tensor& terms, const Argument& prototype) {
  const Tensor sum = call.shape.empty_like(call.context, prototype, prototype.dtype);
  with_compute_type(call.compute_dtype, [&]<class A>(A) {
    backend::finalize(
        SumToScalar<A>{static_cast<A*>(terms.data_ptr()), {sum.data_ptr(), prototype.dtype}},
        {1, terms.numel()}, call.context);
  });
  return sum;
}

// Returns the pass's outputs; those that are not requested are nullopt.
template <class P>
std::array<OptionalTensor, P::kOutputs> run_pass(const MapCall& call, const P& pass,
                                                 std::array<Output, P::kOutputs> outputs) {
  if (call.has_work()) {
    Layout layout = call.make_layout(P::get_roles(), outputs);
    for (int k = 0; k < P::kOutputs; ++k) {
      if (outputs[k].is_requested && has_bit(P::kReducedSlots & ~P::kSummedSlots, P::kInputs + k))
        PADDLE_OPS_CHECK(call.is_complete(outputs[k]), "output ", k, " has shape ",
                         outputs[k].prototype->sizes, "; expected ",
                         Argument(*outputs[k].tensor).sizes,
                         ", because only a sum can be reduced along these axes");
    }
    run_map(layout, pass, call.compute_dtype, call.context);
  } else {
    PADDLE_OPS_CHECK(call.shape.numel() > 0 || P::kReducedSlots == P::kSummedSlots,
                     "the inputs have shape ", call.shape.sizes(),
                     "; expected at least 1 element, because only a sum can be reduced from none");
    call.allocate_outputs(P::get_roles(), outputs);
  }
  std::array<OptionalTensor, P::kOutputs> results;
  for (int k = 0; k < P::kOutputs; ++k) {
    Output& output = outputs[k];
    if (!output.is_requested) continue;
    if (!has_bit(P::kReducedSlots, P::kInputs + k) || call.is_complete(output))
      results[k] = std::move(output.tensor);
    else if (output.prototype->numel == 1 && output.tensor->numel() <= kMaxSumToScalarCount)
      results[k] = sum_to_scalar(call, *output.tensor, *output.prototype);
    else
      results[k] = call.complete_sum(output);
  }
  return results;
}

}  // namespace paddle_ops
