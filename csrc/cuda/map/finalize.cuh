// CUDA's finalize kernel. core/partials.h defines a finalize op.
#pragma once

#include "core/partials.h"
#include "cuda/map/tuning.h"
#include "cuda/runtime.cuh"

namespace paddle_ops::cuda {

// A finalize op and its thread mapping. From the least significant, the bits of threadIdx.x select
// the value, the input index and the partial index.
template <class FinalizeOp>
struct FinalizeJob {
  using R = typename FinalizeOp::Accumulator;
  FinalizeOp op;
  FinalizeExtent extent;
  uint32_t value_bits, input_bits, blocks;

  static uint32_t get_thread_count(int64_t count, int64_t max_count) {
    return std::bit_ceil<uint64_t>(std::min(count, max_count));
  }

  static uint32_t get_adjacent_value_count(FinalizeExtent extent) {
    return get_thread_count(extent.value_count, kFinalizeAdjacentValues);
  }

  static uint32_t get_block_size(FinalizeExtent extent) {
    const int64_t threads_y =
        ceil_div<int64_t>(extent.partial_count * extent.inputs_per_value, kFinalizeTermsPerThread);
    return std::max(
        get_thread_count(threads_y * get_adjacent_value_count(extent), kFinalizeThreads),
        get_thread_count(threads_y * extent.value_count, kThreads));
  }

  FinalizeJob(const FinalizeOp& op, FinalizeExtent extent, uint32_t threads)
      : op(op), extent(extent) {
    const int64_t terms = extent.partial_count * extent.inputs_per_value;
    const uint32_t threads_y = get_thread_count(ceil_div<int64_t>(terms, kFinalizeTermsPerThread),
                                                threads / get_adjacent_value_count(extent));
    value_bits = std::countr_zero(threads / threads_y);
    input_bits = std::countr_zero(get_thread_count(extent.inputs_per_value, threads_y));
    blocks = ceil_div<int64_t>(extent.value_count, threads / threads_y);
  }

  LANE_FN void run(uint32_t block, double* shared) const {
    const uint32_t threads_x = 1 << value_bits, input_threads = 1 << input_bits,
                   row = threadIdx.x >> value_bits;
    const uint32_t partial_threads = blockDim.x >> value_bits >> input_bits;
    const int64_t value = int64_t{block} * threads_x + (threadIdx.x & (threads_x - 1));
    auto state = R::template identity<double>();
    if (value < extent.value_count) {
#pragma unroll 1
      for (int64_t input_index = row & (input_threads - 1); input_index < extent.inputs_per_value;
           input_index += input_threads) {
#pragma unroll(R::kWidth > 1 ? 4 : 8)
        for (uint32_t partial_index = row >> input_bits; partial_index < extent.partial_count;
             partial_index += partial_threads)
          state = R::combine(state, op.load_state(value, partial_index, input_index));
      }
    }
    double* const thread_state = shared + threadIdx.x;
#pragma unroll 1
    for (uint32_t stride = blockDim.x / 2; stride >= threads_x; stride /= 2) {
      if (threadIdx.x >= stride && threadIdx.x < 2 * stride)
        write_planes(thread_state, kFinalizeThreads, state);
      __syncthreads();
      if (threadIdx.x < stride)
        state = R::combine(state,
                           read_planes<double, R::kWidth>(thread_state + stride, kFinalizeThreads));
    }
    if (row == 0 && value < extent.value_count) op.write(value, state);
  }
};

template <class FinalizeOp, class SecondOp>
struct FinalizeJobPair {
  FinalizeJob<FinalizeOp> first;
  FinalizeJob<SecondOp> second;

  LANE_FN void run(uint32_t block, double* shared) const {
    block < first.blocks ? first.run(block, shared) : second.run(block - first.blocks, shared);
  }
};

template <class Jobs, int Width>
__global__ void __launch_bounds__(kFinalizeThreads)
    finalize_kernel(const __grid_constant__ Jobs jobs) {
  __shared__ double shared[Width * kFinalizeThreads];
  wait_for_preceding_kernels();
  jobs.run(blockIdx.x, shared);
}

template <class FinalizeOp>
void finalize(const FinalizeOp& op, FinalizeExtent extent, const LaunchContext& context) {
  const uint32_t threads = FinalizeJob<FinalizeOp>::get_block_size(extent);
  const FinalizeJob<FinalizeOp> job(op, extent, threads);
  launch(finalize_kernel<FinalizeJob<FinalizeOp>, FinalizeOp::Accumulator::kWidth>, job.blocks,
         threads, 0, context, job, LaunchMode::kProgrammaticDependent);
}

// Runs two independent finalize ops in one launch.
template <class FinalizeOp, class SecondOp>
void finalize(const FinalizeOp& op, FinalizeExtent extent, const SecondOp& second_op,
              FinalizeExtent second_extent, const LaunchContext& context) {
  constexpr int kWidth =
      std::max<int>(FinalizeOp::Accumulator::kWidth, SecondOp::Accumulator::kWidth);
  const uint32_t threads = std::max(FinalizeJob<FinalizeOp>::get_block_size(extent),
                                    FinalizeJob<SecondOp>::get_block_size(second_extent));
  const FinalizeJobPair<FinalizeOp, SecondOp> jobs{{op, extent, threads},
                                                   {second_op, second_extent, threads}};
  launch(finalize_kernel<FinalizeJobPair<FinalizeOp, SecondOp>, kWidth>,
         jobs.first.blocks + jobs.second.blocks, threads, 0, context, jobs,
         LaunchMode::kProgrammaticDependent);
}

}  // namespace paddle_ops::cuda
