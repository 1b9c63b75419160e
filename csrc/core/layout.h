// The memory layout of an op's operands. Both backends iterate over one flat index, which follows
// the output's memory order, and address each operand through an OffsetCalculator.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "core/types.h"

namespace paddle_ops {

constexpr int kMaxOperands = 16;

// CUDA kernels use 32-bit indices and at most kMaxRank axes per operand. A layout that exceeds
// these limits is split into chunks.
constexpr int64_t kIndexLimit = (int64_t{1} << 31) - (1 << 16);
constexpr int kMaxRank = 6;

struct Operand {
  char* data = nullptr;  // null for a constant input or an unused output
  DType dtype = DType::F32;
  uint64_t constant = 0;  // the bit pattern of a `dtype` value
  int64_t origin = 0;     // bits to skip at data, for DType::Bit

  static Operand from_number(double value, DType compute_dtype) {
    const bool wide = compute_dtype == DType::F64;
    return {
        nullptr, compute_dtype,
        wide ? std::bit_cast<uint64_t>(value) : std::bit_cast<uint32_t>(static_cast<float>(value))};
  }
};

struct Axis {
  int64_t size;         // at least 2
  bool is_non_reduced;  // broadcast and reduced operands vary only along such axes
  int64_t stride[kMaxOperands];
};

struct Layout {
  std::vector<Axis> axes;  // innermost first
  Operand operands[kMaxOperands];
  // Iterates over the tiles in reverse, so that consecutive passes reuse cached data.
  bool is_reversed = false;
  // The preceding kernel is a finalize kernel, which writes no per-element input.
  bool follows_finalize = false;

  int64_t numel() const {
    int64_t count = 1;
    for (const Axis& axis : axes) count *= axis.size;
    return count;
  }
};

// One operand's axes, coalesced where its strides allow. A dense operand has rank 1.
struct OffsetCalculator {
  enum AxisSet { kAllAxes, kNonReducedAxes };

  int rank = 0;
  int64_t size[64];
  int64_t stride[64];

  OffsetCalculator() {}

  OffsetCalculator(const Layout& layout, int slot, AxisSet axis_set = kAllAxes) {
    for (const Axis& axis : layout.axes) {
      if (axis_set == kNonReducedAxes && !axis.is_non_reduced) continue;
      if (rank > 0 && axis.stride[slot] == stride[rank - 1] * size[rank - 1]) {
        size[rank - 1] *= axis.size;
      } else {
        size[rank] = axis.size;
        stride[rank++] = axis.stride[slot];
      }
    }
    if (rank == 0) size[0] = stride[0] = rank = 1;
  }

  bool fits_32_bit_indexing() const { return rank <= kMaxRank && get_last_offset() <= kIndexLimit; }
  bool is_dense() const { return rank == 1 && stride[0] == 1; }

  int64_t get_offset(int64_t index) const {
    int64_t sum = 0;
    for (int d = 0; d < rank - 1; ++d) {
      sum += index % size[d] * stride[d];
      index /= size[d];
    }
    return sum + index * stride[rank - 1];
  }

  int64_t get_last_offset() const {
    int64_t sum = 0;
    for (int d = 0; d < rank; ++d) sum += (size[d] - 1) * stride[d];
    return sum;
  }
};

inline bool is_one_chunk(const Layout& layout) {
  for (int slot = 0; slot < kMaxOperands; ++slot) {
    if (layout.operands[slot].data && !OffsetCalculator(layout, slot).fits_32_bit_indexing())
      return false;
  }
  return layout.numel() <= kIndexLimit;
}

// The slots of a row reduction's layout. Non-reduced axes index the rows; reduced axes are
// innermost.
enum RowSlot { kRowInput, kRowResult, kRowGradOutput, kRowGradInput, kRowTies };

// The capacity of the XPU2 row kernel's local buffer, in floats. Every backend uses this limit.
constexpr int kMaxRowLength = 832;

}  // namespace paddle_ops
