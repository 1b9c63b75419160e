// The CPU loops run on torch's own thread pool.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <new>

#include "cpu/tuning.h"

namespace paddle_ops::cpu {

inline int64_t get_thread_count(int64_t elements) {
  return elements <= kElementsPerThread ? 1 : torch::stable::get_num_threads();
}

// Buffers that are too large for a small thread stack. A thread uses one such object at a time.
alignas(64) inline thread_local char thread_scratch[176 << 10];

template <class Buffers>
Buffers& get_thread_buffers() {
  static_assert(sizeof(Buffers) <= sizeof thread_scratch && std::is_trivial_v<Buffers>);
  return *new (thread_scratch) Buffers;
}

// Calls body(begin, end) on torch's threads. The message of an exception in `body` would be lost.
template <class Body>
void parallel_for(int64_t tasks, int64_t elements_per_task, const Body& body) {
  if (tasks == 1 || tasks * elements_per_task <= kElementsPerThread) return body(0, tasks);
  torch::stable::parallel_for(0, tasks, (kElementsPerThread - 1) / elements_per_task + 1, body);
}

}  // namespace paddle_ops::cpu
