// Splits a layout that exceeds an Accessor's limits into chunks within them.
#pragma once

#include "core/layout.h"

namespace paddle_ops::cuda {

// `shares_outputs` is true if both halves reduce into the same values.
struct LayoutSplit {
  Layout first, second;
  bool shares_outputs;

  explicit LayoutSplit(const Layout& layout);
};

// Calls launch(chunk, accumulates) for each chunk. `accumulates` is true if an earlier chunk
// reduced into the same values.
template <class Launch>
void for_each_chunk(const Layout& layout, const Launch& launch, bool accumulates = false) {
  if (is_one_chunk(layout)) return launch(layout, accumulates);
  const LayoutSplit split(layout);
  for_each_chunk(split.first, launch, accumulates);
  for_each_chunk(split.second, launch, accumulates || split.shares_outputs);
}

}  // namespace paddle_ops::cuda
