// A *pack* is the elements of an operand that a thread accesses at once, usually 16 bytes.
#pragma once

#include "core/types.h"

namespace paddle_ops::cuda {

// The elements first + j * step, for each bit j of `valid`.
struct PackIndex {
  uint32_t first, step, valid;
};

// The lanes of the pack at `first` whose indices are in [begin, end).
template <int N>
LANE_FN PackIndex clip(uint32_t first, uint32_t step, uint32_t begin, uint32_t end) {
  PackIndex index{first, step, (1 << N) - 1};
  if (first >= begin && first + (N - 1) * step < end) return index;
#pragma unroll 1
  for (int j = 0; j < N; ++j, first += step) index.valid ^= (first < begin || first >= end) << j;
  return index;
}

}  // namespace paddle_ops::cuda
