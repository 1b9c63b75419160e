// The features that the kernels require of nvcc and its host compiler. It includes nothing from
// csrc, so that an error there fails the install and is not reported as an unsupported toolkit.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

__global__ void fill(const __grid_constant__ std::span<float> values) {
  values.data()[threadIdx.x] = __half2float(__float2half(1));
}

void launch(std::span<float> values) { fill<<<1, std::bit_floor(values.size())>>>(values); }
