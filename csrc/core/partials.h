// The partial results of a map loop's reduction, and the finalize ops that complete them.
//
// For each of extent.value_count results, finalize(op, extent) loads the float64 states
// op.load_state(value, partial_index, input_index), combines them with FinalizeOp::Accumulator in a
// fixed order, and calls op.write(value, state).
#pragma once

#include "core/launch_context.h"
#include "core/pass.h"

#ifdef __CUDACC__
#include "cuda/element.cuh"
#else
#include "cpu/element.h"
#endif

namespace paddle_ops {

struct FinalizeExtent {
  int64_t value_count, partial_count, inputs_per_value = 1;
};

// States in the compute type A, with shape [R::kWidth][partial_count][value_count]. The value index
// runs along the layout's non-reduced axes.
template <class R, class A>
struct PartialStates {
  A* data;
  int64_t partial_count, value_count;

  LANE_FN int64_t get_plane_stride() const { return partial_count * value_count; }

  LANE_FN Values<double, R::kWidth> at(int64_t partial_index, int64_t value) const {
    return read_planes<double, R::kWidth>(data + partial_index * value_count + value,
                                          get_plane_stride());
  }
};

struct Partials {
  Workspace memory;  // null if the loop wrote the results directly
  int64_t partial_count = 0, value_count = 0;

  template <class R, class A>
  PartialStates<R, A> get_states() const {
    return {static_cast<A*>(memory.get()), partial_count, value_count};
  }
};

// What a map loop does with the states of a pass's reduced outputs.
enum class Reductions {
  kWriteOutputs,  // writes to the dense output operands if partial_count is 1
  kKeepPartials,  // always returns the partial states
};

// The default finalize op: writes each accumulator's result to its reduced output.
template <class P, class A>
struct WriteOutputs {
  using Accumulator = typename P::Reduction;
  PartialStates<Accumulator, A> states;
  Array outputs[P::kOutputs];

  WriteOutputs(const Partials& partials, const Layout& layout)
      : states(partials.get_states<Accumulator, A>()) {
    for (int k = 0; k < P::kOutputs; ++k)
      outputs[k] = {layout.operands[P::kInputs + k].data, layout.operands[P::kInputs + k].dtype};
  }

  LANE_FN auto load_state(int64_t value, int64_t partial_index, int64_t) const {
    return states.at(partial_index, value);
  }

  LANE_FN void write(int64_t value, const Values<double, Accumulator::kWidth>& state) const {
    Accumulator::for_each_field([&](auto field) INLINED {
      const Array output = outputs[field.kOutput];
      if (output.data) store_element<A>(output, value, field.project(field.get(state)));
    });
  }
};

// A finalize op with a large inputs_per_value has little parallelism, so it can run in two stages:
// FirstStageOp reduces each chunk of `chunk_size` inputs, and SecondStageOp reduces the chunks.
template <class FinalizeOp>
struct FirstStageOp {
  using Accumulator = typename FinalizeOp::Accumulator;
  FinalizeOp op;
  FinalizeExtent extent;
  int64_t chunk_size;
  PartialStates<Accumulator, double> chunk_states;

  LANE_FN auto load_state(int64_t value, int64_t partial_index, int64_t input_index) const {
    input_index += value / extent.value_count * chunk_size;
    return input_index < extent.inputs_per_value
               ? op.load_state(value % extent.value_count, partial_index, input_index)
               : Accumulator::template identity<double>();
  }

  LANE_FN void write(int64_t value, const Values<double, Accumulator::kWidth>& state) const {
    write_planes(chunk_states.data + value, chunk_states.get_plane_stride(), state);
  }
};

template <class FinalizeOp>
struct SecondStageOp {
  using Accumulator = typename FinalizeOp::Accumulator;
  FinalizeOp op;
  PartialStates<Accumulator, double> chunk_states;

  LANE_FN auto load_state(int64_t value, int64_t chunk_index, int64_t) const {
    return chunk_states.at(chunk_index, value);
  }

  LANE_FN void write(int64_t value, const Values<double, Accumulator::kWidth>& state) const {
    op.write(value, state);
  }
};

// SumToScalar sums an array of the compute type in a single thread or block, up to this size.
constexpr int64_t kMaxSumToScalarCount = 1 << 15;

template <class A>
struct SumToScalar {
  using Accumulator = SumAccumulator;
  const A* terms;
  Array sum;

  LANE_FN Values<double, 1> load_state(int64_t, int64_t partial_index, int64_t) const {
    return {terms[partial_index]};
  }

  LANE_FN void write(int64_t, Values<double, 1> total) const {
    store_element<A>(sum, 0, total.at[0]);
  }
};

}  // namespace paddle_ops
