// The index arithmetic of one axis of a convolution, and of its adjoint.
//
// A thread writes *centers* of one tensor, and reads a *window* of another around each. In a
// convolution the centers are the output. In its adjoint, which is the input's gradient or a
// transposed convolution, they are the input, and split into `stride` *phases* with their own taps.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/types.h"

namespace paddle_ops::convolution {

constexpr int kMaxStride = 4;

// output[o] is the sum over k of weight[k] * input[stride * o + dilation * k - padding].
struct AxisGeometry {
  int input_size = 1, output_size = 1, kernel_size = 1, stride = 1, padding = 0, dilation = 1;
};

// Center u of a phase has the index `phase + phase_count * u`. Its tap j multiplies the weight at
// `first_tap + tap_step * j` by the window at `window_origin + window_step * u + tap_spacing * j`.
struct Phase {
  int center_count, tap_count, first_tap, window_origin;
};

struct AxisPlan {
  int phase_count, tap_step, window_step, tap_spacing, window_size;
  Phase phases[kMaxStride];

  AxisPlan() = default;

  [[gnu::noinline]] AxisPlan(const AxisGeometry& axis, bool is_adjoint) : phases{} {
    const int dilation = axis.kernel_size == 1 ? axis.stride : axis.dilation;
    if (!is_adjoint) {
      phase_count = tap_step = 1, window_step = axis.stride, tap_spacing = dilation;
      window_size = axis.input_size;
      phases[0] = {axis.output_size, axis.kernel_size, 0, -axis.padding};
      return;
    }
    const int divisor = std::gcd(axis.stride, dilation);
    phase_count = axis.stride, tap_step = -axis.stride / divisor;
    window_step = 1, tap_spacing = dilation / divisor, window_size = axis.output_size;
    for (int index = 0; index < phase_count; ++index) {
      Phase& phase = phases[index];
      phase.center_count = ceil_div(axis.input_size - index, axis.stride);
      for (int k = 0; k < axis.kernel_size; ++k) {
        const int distance = index + axis.padding - dilation * k;
        if (distance % axis.stride) continue;
        ++phase.tap_count, phase.first_tap = k, phase.window_origin = distance / axis.stride;
      }
    }
  }

  int get_max_tap_count() const {
    int count = 0;
    for (const Phase& phase : phases) count = std::max(count, phase.tap_count);
    return count;
  }
};

// A tensor with `Rank` spatial axes. Its offsets are below 2^31, and arithmetic on them is modular.
template <int Rank>
struct StridedTensor {
  void* data = nullptr;
  uint32_t sample_stride = 0, channel_stride = 0, strides[Rank] = {};

  // Returns true if each run of `width` channels can be one aligned access.
  bool can_vectorize(int width, int element_size) const {
    uint32_t bits = reinterpret_cast<uintptr_t>(data) / element_size | sample_stride;
    for (const uint32_t stride : strides) bits |= stride;
    return !data || (channel_stride == 1 && bits % width == 0);
  }
};

// Returns true for 0 <= index < size.
LANE_FN bool is_in_range(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

}  // namespace paddle_ops::convolution
