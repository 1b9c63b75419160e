// Addresses one operand's elements in a kernel. Strides and dtype are run-time values, uniform
// across threads, so that few instantiations cover every case.
#pragma once

#include "core/fast_divmod.h"
#include "core/layout.h"
#include "cuda/primitives.cuh"

namespace paddle_ops::cuda {

struct Accessor {
  static constexpr int kMinSlicePacks = 16;  // packs in a run

  enum Mode : uint8_t {
    kAbsent,     // a constant input or an unused output
    kRepeated,   // all lanes read one element
    kWide,       // a pack is contiguous and aligned
    kUnaligned,  // a pack is contiguous
    kSliced,     // packs are contiguous, except those that cross the end of a run
    kScattered,
  };

  // offset(i) = i * stride + the sum of (i / span) * step, modulo 2^32.
  struct Carry {
    FastDivmod span;
    uint32_t step;
  };

  char* data;
  uint64_t constant;
  uint32_t origin, stride;
  uint8_t carries;
  DType dtype;
  Mode mode;
  Carry carry[kMaxRank - 1];

  Accessor() = default;

  // `lanes` is the pack size; packs start at multiples of it.
  Accessor(const Layout& layout, int slot, int lanes,
           OffsetCalculator::AxisSet axis_set = OffsetCalculator::kAllAxes) {
    const Operand& operand = layout.operands[slot];
    const OffsetCalculator calculator(layout, slot, axis_set);
    data = operand.data, constant = operand.constant, origin = operand.origin;
    dtype = operand.dtype, stride = calculator.stride[0], carries = calculator.rank - 1;
    const bool has_full_packs = calculator.rank == 1 || calculator.size[0] % lanes == 0;
    const int alignment = dtype == DType::Bit ? 1 : std::min(16, lanes * get_element_size(dtype));
    bool aligned = origin == 0 && reinterpret_cast<uintptr_t>(data) % alignment == 0;
    int64_t span = 1;
    for (int d = 1; d < calculator.rank; ++d) {
      span *= calculator.size[d - 1];
      carry[d - 1] = {span,
                      static_cast<uint32_t>(calculator.stride[d] -
                                            calculator.size[d - 1] * calculator.stride[d - 1])};
      aligned = aligned && calculator.stride[d] % lanes == 0;
    }
    const bool sliced =
        stride == 1 && calculator.size[0] >= kMinSlicePacks * lanes && dtype != DType::Bit;
    mode = !data                            ? kAbsent
           : has_full_packs && stride == 0  ? kRepeated
           : !has_full_packs && sliced      ? kSliced
           : !has_full_packs || stride != 1 ? kScattered
           : aligned                        ? kWide
           : dtype == DType::Bit            ? kScattered
                                            : kUnaligned;
  }

  bool supports_full_packs(bool is_output) const {
    const bool is_wide_or_absent = mode == kWide || mode == kAbsent;
    return is_output && dtype != DType::Bit ? is_wide_or_absent : mode != kScattered;
  }

  // Adjusts `mode` for packs whose lanes are not adjacent.
  void stripe() {
    if (mode >= kWide || (mode == kRepeated && carries)) mode = kScattered;
  }

  template <int N>
  LANE_FN void get_offsets(uint32_t first, uint32_t step, uint32_t (&offset)[N]) const {
#pragma unroll
    for (int j = 0; j < N; ++j) offset[j] = (first + j * step) * stride;
#pragma unroll 1
    for (int d = 0; d < carries; ++d) {
      const Carry c = carry[d];
#pragma unroll
      for (int j = 0; j < N; ++j) offset[j] += c.span.quotient(first + j * step) * c.step;
    }
  }

  LANE_FN uint32_t get_offset(uint32_t index) const {
    uint32_t one[1];
    get_offsets(index, 0, one);
    return one[0];
  }
};

}  // namespace paddle_ops::cuda
