// The CPU's finalize loop. core/partials.h defines a finalize op.
#pragma once

#include "core/partials.h"
#include "cpu/threads.h"

namespace paddle_ops::cpu {

template <class FinalizeOp>
void finalize(const FinalizeOp& op, FinalizeExtent extent, const LaunchContext&) {
  using R = typename FinalizeOp::Accumulator;
  constexpr int64_t kBatchSize = 128;  // values whose states are adjacent in memory
  const int64_t terms = std::max<int64_t>(1, extent.partial_count * extent.inputs_per_value);
  const auto run = [&](int64_t first, int64_t count) {
    Values<double, R::kWidth> states[kBatchSize];
    std::fill_n(states, count, R::template identity<double>());
    for (int64_t partial_index = 0; partial_index < extent.partial_count; ++partial_index) {
      for (int64_t input_index = 0; input_index < extent.inputs_per_value; ++input_index) {
        for (int64_t k = 0; k < count; ++k)
          states[k] = R::combine(states[k], op.load_state(first + k, partial_index, input_index));
      }
    }
    for (int64_t k = 0; k < count; ++k) op.write(first + k, states[k]);
  };
  parallel_for(ceil_div(extent.value_count, kBatchSize),
               terms * std::min(extent.value_count, kBatchSize), [&](int64_t begin, int64_t end) {
                 for (int64_t first = begin * kBatchSize; first < end * kBatchSize;
                      first += kBatchSize)
                   run(first, std::min(kBatchSize, extent.value_count - first));
               });
}

template <class FinalizeOp, class SecondOp>
void finalize(const FinalizeOp& op, FinalizeExtent extent, const SecondOp& second_op,
              FinalizeExtent second_extent, const LaunchContext& context) {
  finalize(op, extent, context), finalize(second_op, second_extent, context);
}

}  // namespace paddle_ops::cpu
