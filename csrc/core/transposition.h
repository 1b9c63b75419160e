// An input whose memory order differs from the iteration order, such as NHWC in an NCHW loop, would
// load a cache line per element. It is faster to transpose it in square tiles into an output
// buffer, which the loop then reads and overwrites.
#pragma once

#include "core/pass.h"

namespace paddle_ops {

// `target` is dense along the calculator's axes. A tile spans axis 0 and axis `inner`.
struct Transposition {
  const char* source;
  char* target = nullptr;
  int element_bytes;
  OffsetCalculator calculator;  // of the source
  int inner;                    // the source's axis with stride 1

  Transposition(const Layout& layout, int from)
      : source(layout.operands[from].data),
        element_bytes(get_element_size(layout.operands[from].dtype)),
        calculator(layout, from),
        inner(std::find(calculator.stride, calculator.stride + calculator.rank, 1) -
              calculator.stride) {}

  // Along a short axis most of a tile is empty, and adjacent elements already share cache lines.
  bool is_profitable(int64_t min_axis_size) const {
    return inner > 0 && inner < calculator.rank && calculator.stride[0] != 0 &&
           std::min(calculator.size[0], calculator.size[inner]) >= min_axis_size;
  }

  // The grid of tiles with tile_size x tile_size elements.
  int64_t get_step_size(int axis, int64_t tile_size) const {
    return axis == 0 || axis == inner ? tile_size : 1;
  }
  int64_t get_step_count(int axis, int64_t tile_size) const {
    return ceil_div(calculator.size[axis], get_step_size(axis, tile_size));
  }
  int64_t get_tile_count(int64_t tile_size) const {
    int64_t count = 1;
    for (int axis = 0; axis < calculator.rank; ++axis) count *= get_step_count(axis, tile_size);
    return count;
  }

  int64_t get_target_stride(int axis) const {
    return axis == 0 ? 1 : calculator.size[axis - 1] * get_target_stride(axis - 1);
  }
};

// Calls copy(transposition) for each per-element input where that is profitable and a dense output
// of the same dtype aliases no input, and rebinds the input to that output's buffer.
template <class Copy>
void transpose_inputs(Layout& layout, Roles roles, int64_t min_axis_size, Copy copy) {
  const auto inputs = layout.operands, outputs = inputs + roles.inputs;
  for (int from = roles.inputs - 1; from >= 0; --from) {
    if (!has_bit(roles.get_per_element_slots(), from) || !inputs[from].data) continue;
    Transposition transposition(layout, from);
    if (!transposition.is_profitable(min_axis_size)) continue;
    for (int to = roles.inputs; to < roles.get_slot_count(); ++to) {
      const Operand target = layout.operands[to];
      const auto aliases_target = [&](const Operand& input) { return input.data == target.data; };
      if (!has_bit(roles.get_per_element_slots(), to) || !target.data ||
          target.dtype != inputs[from].dtype || !OffsetCalculator(layout, to).is_dense() ||
          std::any_of(inputs, outputs, aliases_target)) {
        continue;
      }
      transposition.target = target.data;
      copy(transposition);
      inputs[from] = target;
      for (Axis& axis : layout.axes) axis.stride[from] = axis.stride[to];
      break;
    }
  }
}

}  // namespace paddle_ops
