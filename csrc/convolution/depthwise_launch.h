// Chooses the instantiation of the depthwise program for a call, and runs it.
#pragma once

#include "convolution/depthwise.h"

namespace paddle_ops::convolution {

struct DepthwiseCall {
  DepthwiseArguments arguments;  // without `plan` and `partials`
  AxisGeometry rows, columns;
  int sample_count, channel_count;
  Array grad_weight, grad_bias;  // backward's contiguous results
};

template <class Program>
void launch_depthwise(const DepthwiseCall& call, const LaunchContext& context) {
  using A = typename Program::A;
  Program program{call.arguments};
  const auto min_counts = program.sums_bias
                              ? std::pair(call.rows.output_size, call.columns.output_size)
                              : std::pair(0, 0);
  program.plan = {{call.rows, Program::kIsBackward},
                  {call.columns, Program::kIsBackward},
                  min_counts,
                  call.sample_count,
                  call.channel_count,
                  Program::kWidth,
                  backend::get_sm_count(context.device_index) * Program::kBlocksPerSm};
  const int64_t tap_count = program.dense.values.stride;
  const FinalizeExtent extent{(tap_count + 1) * call.channel_count, program.plan.item_block_count};
  Workspace partials;
  if (call.grad_weight.data || call.grad_bias.data)
    partials = context.allocate_workspace(extent.value_count * extent.partial_count * sizeof(A));
  program.partials = partials.get();
  backend::run_blocks(program, program.plan.get_block_count(), context);
  if (!partials) return;
  const SumWeightGradients<A> op{
      {static_cast<A*>(partials.get()), extent.partial_count, extent.value_count},
      tap_count,
      call.channel_count,
      call.grad_weight,
      call.grad_bias};
  backend::finalize(op, extent, context);
}

// An instantiation: its taps, and the channels that a thread takes of a half type and a wider one.
struct DepthwiseShape {
  int rows, columns, half_width, width, depth, blocks_per_sm;
};

template <class T, DepthwiseMode Mode, DepthwiseShape Shape>
bool try_depthwise(const DepthwiseCall& call, const LaunchContext& context) {
  constexpr int kWidth = sizeof(T) == 2 ? Shape.half_width : Shape.width;
  constexpr bool kIsBackward = Mode == DepthwiseMode::kBackward;
  // The loads in flight take the same registers with 16 bytes each as with 8.
  constexpr int kDepth = kWidth * sizeof(T) > 8 ? Shape.depth / 2 : Shape.depth;
  const DepthwiseArguments& arguments = call.arguments;
  const bool fits = call.channel_count % kWidth == 0 &&
                    AxisPlan(call.rows, kIsBackward).get_max_tap_count() <= Shape.rows &&
                    AxisPlan(call.columns, kIsBackward).get_max_tap_count() <= Shape.columns;
  if (!fits) return false;
  for (const auto& tensor : {arguments.window, arguments.result, arguments.input}) {
    if (kWidth > 1 && !tensor.can_vectorize(kWidth, sizeof(T))) return false;
  }
  using Program =
      Depthwise<T, Mode, Shape.rows, Shape.columns, kWidth, kDepth, Shape.blocks_per_sm>;
  launch_depthwise<Program>(call, context);
  return true;
}

// Runs the first of `Shapes` that fits, if any.
template <class T, DepthwiseMode Mode, DepthwiseShape... Shapes>
bool dispatch_depthwise(const DepthwiseCall& call, const LaunchContext& context) {
  return (try_depthwise<T, Mode, Shapes>(call, context) || ...);
}

template <class T, DepthwiseMode Mode>
bool run_depthwise(const DepthwiseCall& call, const LaunchContext& context) {
  using S = DepthwiseShape;
  if constexpr (Mode == DepthwiseMode::kForwardWithNorms) {
    return dispatch_depthwise<T, Mode, S{3, 3, 4, 4, 4, 3}>(call, context);
  } else if constexpr (Mode == DepthwiseMode::kForward) {
    return dispatch_depthwise<T, Mode, S{3, 1, 4, 4, 4, 8}, S{7, 1, 4, 2, 4, 4},
                              S{7, 1, 1, 1, 4, 8}, S{3, 3, 4, 4, 4, 4}, S{3, 3, 2, 1, 4, 8},
                              S{3, 3, 1, 1, 4, 8}, S{5, 5, 2, 1, 2, 4}, S{7, 7, 2, 1, 2, 3},
                              S{7, 7, 1, 1, 2, 3}>(call, context);
  } else {
    return dispatch_depthwise<T, Mode, S{3, 1, 4, 2, 4, 4}, S{2, 2, 4, 4, 4, 4},
                              S{7, 1, 2, 1, 4, 4}, S{7, 1, 1, 1, 4, 4}, S{3, 3, 4, 4, 6, 2},
                              S{3, 3, 2, 2, 3, 4}, S{3, 3, 1, 1, 3, 5}, S{5, 5, 2, 2, 3, 2},
                              S{7, 7, 1, 1, 2, 3}>(call, context);
  }
}

}  // namespace paddle_ops::convolution
