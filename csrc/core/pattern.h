// The five levels into which the map loops sort a layout's axes.
#pragma once

#include "core/layout.h"

namespace paddle_ops {

// The flat index as [repeats][groups][rows][segments][inner]. A broadcast or reduced operand has
// one value for each (group, segment). The last three levels form a *matrix*, in which that value
// is constant along each column.
//
//   one value       inner = everything
//   NCHW channel    rows = N, segments = C, inner = HW
//   last axis       rows = the rest, segments = C
//   [N,1,H,W] mask  groups = N, rows = C, segments = HW
struct Pattern {
  int64_t inner = 1, segments = 1, rows = 1, groups = 1, repeats = 1;
  bool is_representable = true;  // false if the axes need more than five levels

  Pattern() = default;

  explicit Pattern(const Layout& layout) {
    int64_t* const levels[] = {&inner, &segments, &rows, &groups, &repeats};
    int level = 0;
    for (const Axis& axis : layout.axes) {
      if (axis.is_non_reduced != (level % 2 == 1)) ++level;
      if (level == 5) {
        is_representable = false;
        return;
      }
      *levels[level] *= axis.size;
    }
  }

  int64_t get_column_count() const { return segments * inner; }
  int64_t get_matrix_size() const { return rows * get_column_count(); }
  int64_t get_matrix_count() const { return repeats * groups; }
  int64_t numel() const { return get_matrix_count() * get_matrix_size(); }
  int64_t get_value_count() const { return groups * segments; }
};

// Marks outer axes as non-reduced until the layout is a Pattern with matrices of at least
// kMinMatrixSize elements. The caller must then reduce the reduced outputs over those axes.
inline void fit_to_pattern(Layout& layout) {
  constexpr int64_t kMinMatrixSize = 128;
  const Pattern pattern(layout);
  int64_t unchanged_size;
  if (pattern.get_matrix_count() > 1 && pattern.get_matrix_size() < kMinMatrixSize) {
    unchanged_size = pattern.get_column_count();
  } else if (!pattern.is_representable) {
    unchanged_size = pattern.get_matrix_size();
  } else {
    return;
  }
  int64_t inner_size = 1;
  for (Axis& axis : layout.axes) {
    axis.is_non_reduced |= inner_size >= unchanged_size;
    inner_size *= axis.size;
  }
}

}  // namespace paddle_ops
