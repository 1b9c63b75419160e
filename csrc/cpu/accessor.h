// Presents any operand as contiguous runs of one dtype. A run that is already contiguous in that
// dtype is accessed in place; any other is copied through a buffer that fits the L1 cache.
#pragma once

#include "core/layout.h"
#include "cpu/tuning.h"

namespace paddle_ops::cpu {

struct alignas(64) Buffer {
  char bytes[kBufferElements * sizeof(double)];
};

class Accessor {
 public:
  Accessor() {}

  // The loop accesses the operand's elements as `loop_dtype`.
  void bind(const Layout& layout, int slot, DType loop_dtype,
            OffsetCalculator::AxisSet axis_set = OffsetCalculator::kAllAxes) {
    operand_ = layout.operands[slot];
    new (&calculator_) OffsetCalculator(layout, slot, axis_set);
    loop_dtype_ = loop_dtype;
    bytes_ = get_element_size(operand_.dtype);
    in_place_ = operand_.data && operand_.dtype == loop_dtype && calculator_.stride[0] == 1;
  }

  bool has_data() const { return operand_.data; }
  bool is_dense() const { return in_place_ && calculator_.rank == 1; }

  // A slice that is accessible in place has contiguous runs of get_run_length() elements (0
  // otherwise). Within get_plane_size() elements, the runs are get_pitch() bytes apart.
  int64_t get_run_length() const {
    return in_place_ && calculator_.rank > 1 ? calculator_.size[0] : 0;
  }
  int64_t get_plane_size() const { return calculator_.size[0] * calculator_.size[1]; }
  int64_t get_pitch() const { return calculator_.stride[1] * bytes_; }

  // Returns the approximate memory offset, in elements, for a flat index offset of `elements`.
  int64_t get_memory_distance(int64_t elements) const {
    return get_run_length() && get_run_length() < elements
               ? elements / get_run_length() * calculator_.stride[1]
               : elements;
  }

  // Returns the address of elements [first, first + count), or null if they need a buffer.
  char* locate(int64_t first, int64_t count) const {
    if (!in_place_) return nullptr;
    if (calculator_.rank == 1) return operand_.data + first * bytes_;
    if (first % calculator_.size[0] + count > calculator_.size[0]) return nullptr;
    return operand_.data + calculator_.get_offset(first) * bytes_;
  }

  // These copy up to kBufferElements elements.
  void read(int64_t first, int64_t count, void* to) const;
  void write(int64_t first, int64_t count, const void* from) const;

  template <class T>
  const T* view(int64_t first, int64_t count, Buffer& buffer) const {
    const char* const address = locate(first, count);
    if (!address) read(first, count, buffer.bytes);
    return reinterpret_cast<const T*>(address ? address : buffer.bytes);
  }

 private:
  Operand operand_;
  OffsetCalculator calculator_;
  DType loop_dtype_;
  int bytes_;
  bool in_place_;
};

}  // namespace paddle_ops::cpu
