#include "cuda/map/chunks.h"

namespace paddle_ops::cuda {
namespace {

// Returns the axis whose split brings the layout closest to an Accessor's limits.
int choose_split_axis(const Layout& layout) {
  const auto find_max_axis = [&](auto key) {
    return std::ranges::max_element(layout.axes, {}, key) - layout.axes.begin();
  };
  if (layout.numel() > kIndexLimit) return layout.axes.size() - 1;
  for (int slot = 0; slot < kMaxOperands; ++slot) {
    if (OffsetCalculator(layout, slot).get_last_offset() <= kIndexLimit) continue;
    return find_max_axis([&](const Axis& axis) { return (axis.size - 1) * axis.stride[slot]; });
  }
  // Rank too high: the shortest axis.
  return find_max_axis([](const Axis& axis) { return -axis.size; });
}

Layout narrow_layout(Layout layout, int axis, int64_t first, int64_t size) {
  for (int slot = 0; slot < kMaxOperands; ++slot) {
    Operand& operand = layout.operands[slot];
    if (!operand.data) continue;
    const int64_t skipped = operand.origin + first * layout.axes[axis].stride[slot];
    const bool bits = operand.dtype == DType::Bit;
    operand.data += bits ? skipped / 8 : skipped * get_element_size(operand.dtype);
    operand.origin = bits ? skipped % 8 : 0;
  }
  layout.axes[axis].size = size;
  if (size == 1) layout.axes.erase(layout.axes.begin() + axis);
  return layout;
}

}  // namespace

LayoutSplit::LayoutSplit(const Layout& layout) {
  const int axis = choose_split_axis(layout);
  const int64_t size = layout.axes[axis].size;
  const int64_t head = size >= 256 ? size / 256 * 128 : size / 2;  // keeps the second half aligned
  first = narrow_layout(layout, axis, 0, head);
  second = narrow_layout(layout, axis, head, size - head);
  shares_outputs = !layout.axes[axis].is_non_reduced;
}

}  // namespace paddle_ops::cuda
