// Runs a block program: kStageCount stages of per-thread code, with a barrier between them.
// cpu/blocks.h runs the same programs under the sanitizers.
#pragma once

#include "core/values.h"
#include "cuda/runtime.cuh"

namespace paddle_ops::cuda {

template <class Program>
__global__ void __launch_bounds__(Program::kThreads, Program::kBlocksPerSm)
    block_kernel(const __grid_constant__ Program program) {
  __shared__ typename Program::Shared shared;
  wait_for_preceding_kernels();
  static_for<Program::kStageCount>([&](auto stage) INLINED {
    if (stage > 0) __syncthreads();
    program.template run_stage<stage>(shared, blockIdx.x, threadIdx.x);
  });
}

template <class Program>
void run_blocks(const Program& program, int64_t block_count, const LaunchContext& context) {
  launch(block_kernel<Program>, block_count, Program::kThreads, 0, context, program,
         LaunchMode::kProgrammaticDependent);
}

}  // namespace paddle_ops::cuda
