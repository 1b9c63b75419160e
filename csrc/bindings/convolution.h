// What the bindings of the convolution kernels share. They take tensors of any strides, and are
// fast on channels-last ones. Their outputs and input gradients are channels-last.
#pragma once

#ifdef USE_CUDA
#include "cuda/blocks.cuh"
#else
#include "cpu/blocks.h"
#endif

#include "bindings/backend.h"
#include "tensors/convolution_call.h"

namespace paddle_ops {

// Like with_float_type(), but CUDA has no float64 kernels.
template <class Body>
void with_convolution_type(DType dtype, Body body) {
  with_float_type(dtype, [&]<class T>(T type) {
    if constexpr (kIsCpu || !std::is_same_v<T, double>)
      body(type);
    else
      raise_error({"x has dtype float64; expected float16, bfloat16 or float32 on CUDA"});
  });
}

}  // namespace paddle_ops
