// The few calls that the loops make to the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include "core/launch_context.h"
#include "core/types.h"

namespace paddle_ops::cuda {

void check_cuda_status(cudaError_t status);
int get_sm_count(int device);
void zero_memory(void* memory, int64_t bytes, const LaunchContext& context);

// From compute capability 9.0, programmatic dependent launch overlaps a kernel's start with the end
// of the preceding one. Such a kernel calls wait_for_preceding_kernels() before it accesses memory,
// which also allows the next kernel to start.
enum class LaunchMode { kStreamOrdered, kProgrammaticDependent };

LANE_FN void wait_for_preceding_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

void launch_erased(const void* kernel, dim3 blocks, dim3 threads, int shared_bytes,
                   const LaunchContext& context, const void* arguments, LaunchMode mode);

template <class Arguments>
void launch(void (*kernel)(Arguments), dim3 blocks, dim3 threads, int shared_bytes,
            const LaunchContext& context, const Arguments& arguments,
            LaunchMode mode = LaunchMode::kStreamOrdered) {
  launch_erased(reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes, context,
                &arguments, mode);
}

}  // namespace paddle_ops::cuda
