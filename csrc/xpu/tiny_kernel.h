// An emulation of the Kunlun XPU2 kernel for short rows: its work partition, local buffer and
// accumulation order. It has not been validated against hardware.
#pragma once

#include "cpu/memory.h"
#include "cpu/threads.h"
#include "ops/reduce.h"

namespace paddle_ops::xpu {

constexpr int kCoresPerCluster = 64;
constexpr int kDeviceLanes = 16;

// The functors take vectors; each device lane is emulated by lane 0 of a CPU vector.
using Lane = Vector<float>;

// A sum starts at +0. Max and min start at the first value and ignore NaN, as C's fmax and fmin do
// in the plugin's scalar steps.
template <class Op>
Lane combine_strided(const float* values, int count, int stride) {
  constexpr bool kAdds = std::is_base_of_v<Sum, Op>;
  Lane total = kAdds ? Op::template identity<Lane>() : splat<Lane>(values[0]);
  for (int k = 0; k < count; ++k) {
    const Lane value = splat<Lane>(values[k * stride]), combined = Op::combine(total, value);
    total = kAdds ? combined : total != total ? value : value != value ? total : combined;
  }
  return total;
}

template <class Op>
Lane reduce_row(const float* row, int length) {
  if (length % kDeviceLanes != 0 || length < 2 * kDeviceLanes)
    return combine_strided<Op>(row, length, 1);
  float lanes[kDeviceLanes];
  for (int lane = 0; lane < kDeviceLanes; ++lane) {
    lanes[lane] = combine_strided<Op>(row + lane, length / kDeviceLanes, kDeviceLanes)[0];
  }
  return combine_strided<Op>(lanes, kDeviceLanes, 1);
}

// Reduces rows [first, first + count) through the core's local buffer.
template <class Op, class T>
void run_core(const T* x, T* out, int64_t first, int64_t count, int length) {
  float local[kMaxRowLength];
  const int64_t capacity = kMaxRowLength / length;
  for (int64_t row = first; row < first + count; row += capacity) {
    const int64_t buffered_rows = std::min(capacity, first + count - row);
    cpu::for_each_vector<Lane>(buffered_rows * length, [&](int64_t k, int lanes) {
      cpu::store(local + k, cpu::load<Lane>(x + row * length + k, lanes), lanes);
    });
    for (int64_t k = 0; k < buffered_rows; ++k) {
      cpu::store(out + row + k, Op::finalize(reduce_row<Op>(local + k * length, length), length),
                 1);
    }
  }
}

// Cores are numbered core * clusters + cluster. Those past the last row have no work.
template <class Op, class T>
void reduce_tiny(const T* x, T* out, int64_t rows, int length, int64_t clusters) {
  const int64_t cores = clusters * kCoresPerCluster, rows_per_core = rows / cores,
                remainder = rows % cores;
  cpu::parallel_for(std::min(cores, rows), (rows_per_core + 1) * length,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t core = begin; core < end; ++core) {
                        run_core<Op>(x, out, core * rows_per_core + std::min(core, remainder),
                                     rows_per_core + (core < remainder), length);
                      }
                    });
}

}  // namespace paddle_ops::xpu
