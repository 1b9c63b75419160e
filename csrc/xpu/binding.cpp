#include "bindings/backend.h"
#include "tensors/arguments.h"
#include "xpu/tiny_kernel.h"

namespace paddle_ops {
namespace {

// op_type is 0 for sum, 1 for mean, 2 for max and 3 for min.
Tensor xpu_reduce_tiny(Tensor matrix, int64_t op_type, int64_t clusters) {
  const DeviceContext context(matrix);
  const Argument x(matrix);
  PADDLE_OPS_CHECK(
      x.rank() == 2 && x.numel > 0 && x.sizes[1] <= kMaxRowLength && matrix.is_contiguous(),
      "x has ", &x, "; expected a non-empty contiguous matrix with at most ", kMaxRowLength,
      " columns");
  PADDLE_OPS_CHECK(x.dtype == DType::F32 || x.dtype == DType::F16, "x has dtype ", x.dtype,
                   "; expected float32 or float16");
  PADDLE_OPS_CHECK(op_type >= 0 && op_type < 4, "op_type is ", op_type, "; expected 0 to 3");
  PADDLE_OPS_CHECK(clusters > 0 && clusters <= INT32_MAX, "clusters is ", clusters,
                   "; expected 1 to ", INT32_MAX);
  const int64_t one = 1;
  const Tensor out = context.empty(x.sizes.first(1), {&one, 1}, x.dtype);
  if (!context.has_memory()) return out;
  const auto run = [&]<class T>(T) {
    constexpr std::array kernels{xpu::reduce_tiny<Sum, T>, xpu::reduce_tiny<Mean, T>,
                                 xpu::reduce_tiny<Max, T>, xpu::reduce_tiny<Min, T>};
    kernels[op_type](reinterpret_cast<T*>(x.data()), static_cast<T*>(out.data_ptr()), x.sizes[0],
                     x.sizes[1], clusters);
  };
  x.dtype == DType::F16 ? run(Half{}) : run(float{});
  return out;
}

}  // namespace

PADDLE_OPS_KERNELS(m) { m.impl("xpu_reduce_tiny", TORCH_BOX(&xpu_reduce_tiny)); }

}  // namespace paddle_ops
