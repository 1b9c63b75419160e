// A slice such as x[:, :64] consists of contiguous runs with gaps between them. The loops split
// their work at the gaps and read it in place, which is faster than copying it into a buffer.
#pragma once

#include "cpu/accessor.h"

namespace paddle_ops::cpu {

// `runs` runs of `length` elements, starting at the flat index `first`.
struct RunBatch {
  int64_t first, runs, length;
  bool is_strided = false;  // the runs are separated by equal gaps

  int64_t count() const { return runs * length; }
};

class SliceSplitter {
 public:
  void add(const Accessor& operand) {
    if (operand.get_run_length() < kMinInPlaceRunLength) return;
    const int64_t max_run = std::max(run_, operand.get_run_length());
    run_ = std::min(run_, operand.get_run_length());
    plane_size_ =
        std::min({plane_size_, operand.get_plane_size(), max_run > run_ ? max_run : kNone});
  }

  // Returns the longest batch that starts at `first` and has at most `max_count` elements.
  RunBatch get_batch(int64_t first, int64_t max_count) const {
    if (run_ == kNone) return {first, 1, max_count};
    const int64_t remaining = run_ - first % run_;
    if (remaining < run_ || max_count <= run_) return {first, 1, std::min(max_count, remaining)};
    return {first, std::min(max_count, plane_size_ - first % plane_size_) / run_, run_, true};
  }

  // Returns up to `max_count` segments of `length` elements, or one if a segment contains gaps.
  RunBatch get_segment_batch(int64_t first, int64_t max_count, int64_t length) const {
    if (max_count == 1 || run_ == kNone) return {first, max_count, length};
    if (run_ == length) return get_batch(first, max_count * length);
    return {first, std::clamp<int64_t>((run_ - first % run_) / length, 1, max_count), length};
  }

 private:
  static constexpr int64_t kNone = INT64_MAX;
  // Both are products of the innermost sizes, so the smaller divides the larger.
  int64_t run_ = kNone, plane_size_ = kNone;  // a plane's runs are evenly spaced
};

}  // namespace paddle_ops::cpu
