// The bindings are compiled once for each library: every CPU instruction set, and CUDA.
#pragma once

#include <torch/csrc/stable/library.h>

#ifdef USE_CUDA
#include "cuda/map/map.cuh"
#include "cuda/multi_tensor/multi_tensor.cuh"
#include "cuda/rows/rows.cuh"
#define PADDLE_OPS_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(paddle_ops, CUDA, m)
namespace paddle_ops {
namespace backend = cuda;
constexpr bool kIsCpu = false;
}  // namespace paddle_ops
#else
#include "cpu/map/map.h"
#include "cpu/multi_tensor/multi_tensor.h"
#include "cpu/rows/rows.h"
#define PADDLE_OPS_KERNELS(m)                                             \
  static void register_kernels(torch::stable::detail::StableLibrary&);    \
  STABLE_TORCH_LIBRARY_IMPL(paddle_ops, CPU, m) { register_kernels(m); }  \
  STABLE_TORCH_LIBRARY_IMPL(paddle_ops, Meta, m) { register_kernels(m); } \
  static void register_kernels(torch::stable::detail::StableLibrary& m)
namespace paddle_ops {
namespace backend = cpu;
constexpr bool kIsCpu = true;
}  // namespace paddle_ops
#endif
