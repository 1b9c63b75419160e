// `axes` has a bit for each reduced axis. Results are contiguous, and so is dx when the reduced
// axes are the last ones.
#include "ops/reduce.h"

#include "bindings/passes.h"
#include "tensors/rows.h"

namespace paddle_ops {
namespace {

// `widen` returns the sum of a half type as float32, as autocast requires. `ties` receives the tie
// mask, if the backend stores one.
template <class Op>
Tensor reduce_rows(const Tensor& tensor, int64_t axes, bool keepdim, bool widen,
                   OptionalTensor* ties) {
  DeviceContext context(tensor);
  const Argument x(tensor);
  PADDLE_OPS_CHECK(x.dtype != DType::Bit && (Op::kIntegers || !is_integer(x.dtype)), "x has dtype ",
                   x.dtype, "; expected a floating-point dtype",
                   Op::kIntegers ? ", int32 or int64" : "");
  Rows rows(x, axes);
  rows.bind_input(context, x);
  if (const int64_t bytes =
          ties ? backend::get_tie_mask_bytes(rows.layout, get_element_size(x.dtype)) : 0) {
    *ties = context.empty_bytes(bytes);
    rows.layout.operands[kRowTies].data = static_cast<char*>((*ties)->data_ptr());
  }
  OptionalTensor result;
  const auto run = [&]<class T, class Out>(T, Out) {
    result = rows.empty_result(context, keepdim, kDType<Out>);
    if (!context.has_memory()) return;
    rows.layout.operands[kRowResult].data = static_cast<char*>(result->data_ptr());
    if (std::is_integral_v<T> || ties || result->numel() < x.numel)
      return backend::reduce_rows<Op, T, Out>(rows.layout, context);
    run_map(rows.make_map_layout(kDType<Out>), SingleElementRows{{}, std::is_base_of_v<Sum, Op>},
            get_compute_dtype(x.dtype), context);
  };
  with_type(x.dtype, [&]<class T>(T type) {
    if constexpr (std::is_same_v<Op, Sum>) {
      if (widen || std::is_integral_v<T>) return run(type, Sum::Accumulator<T>{});
    }
    if constexpr (!std::is_integral_v<T> || !std::is_base_of_v<Sum, Op>) run(type, type);
  });
  return *result;
}

template <class Op>
Tensor reduce(Tensor x, int64_t axes, bool keepdim, bool widen) {
  return reduce_rows<Op>(x, axes, keepdim, widen, nullptr);
}

template <class Op>
std::tuple<Tensor, OptionalTensor> reduce_with_ties(Tensor x, int64_t axes, bool keepdim) {
  OptionalTensor ties;
  const Tensor result = reduce_rows<Op>(x, axes, keepdim, false, &ties);
  return {result, ties};
}

template <class GradientOp>
Tensor reduce_backward(GradientOp gradient_op, const Tensor& grad_tensor, const Argument& x,
                       const OptionalTensor& result, const OptionalTensor& ties, int64_t axes) {
  DeviceContext context(grad_tensor);
  const Argument grad_output(grad_tensor);
  PADDLE_OPS_CHECK(grad_output.dtype != DType::Bit && !is_integer(grad_output.dtype),
                   "grad_output has dtype ", grad_output.dtype,
                   "; expected a floating-point dtype");
  Rows rows(x, axes);
  rows.bind_row_operand(kRowGradOutput, grad_output);
  const int64_t tie_mask_bytes =
      GradientOp::kReadsRows
          ? backend::get_tie_mask_bytes(rows.layout, get_element_size(grad_output.dtype))
          : 0;
  if (tie_mask_bytes) {
    PADDLE_OPS_CHECK(ties.has_value(), "ties is None; expected the forward op's tie mask");
    const Argument tie_mask(*ties);
    context.check_same_device(*ties);
    PADDLE_OPS_CHECK(tie_mask.dtype == DType::Bit && tie_mask.numel == tie_mask_bytes &&
                         ties->is_contiguous() &&
                         reinterpret_cast<uintptr_t>(tie_mask.data()) % 2 == 0,
                     "ties has ", &tie_mask, "; expected ", tie_mask_bytes,
                     " contiguous uint8 elements at an even address");
    rows.layout.operands[kRowTies].data = tie_mask.data();
  } else if constexpr (GradientOp::kReadsRows) {
    const Argument out(*result);
    context.check_same_device(*x.tensor), context.check_same_device(*result);
    PADDLE_OPS_CHECK(x.dtype == grad_output.dtype && out.dtype == grad_output.dtype,
                     "x and out have dtypes ", x.dtype, " and ", out.dtype,
                     "; expected grad_output's dtype ", grad_output.dtype);
    rows.bind_input(context, x);
    rows.bind_row_operand(kRowResult, out);
  }
  const Tensor dx = rows.empty_gradient(context, grad_output.dtype);
  if (!context.has_memory()) return dx;
  rows.layout.operands[kRowGradInput].data = static_cast<char*>(dx.data_ptr());
  with_float_type(grad_output.dtype, [&]<class T>(T) {
    backend::broadcast_gradient<GradientOp, T>(rows.layout, gradient_op, context);
  });
  return dx;
}

// `sizes` and `strides` are x's.
Tensor reduce_uniform_backward(Tensor grad_output, std::vector<int64_t> sizes,
                               std::vector<int64_t> strides, int64_t axes, bool is_mean) {
  PADDLE_OPS_CHECK(sizes.size() == strides.size(), "strides is ", strides,
                   "; expected the length of sizes ", sizes);
  Argument x;
  x.sizes = sizes, x.strides = strides;
  for (const int64_t size : sizes)
    PADDLE_OPS_CHECK(size >= 0 && !__builtin_mul_overflow(x.numel, size, &x.numel), "sizes is ",
                     sizes, "; expected non-negative values whose product fits int64");
  return reduce_backward(UniformGradient{is_mean}, grad_output, x, {}, {}, axes);
}

Tensor reduce_ties_backward(Tensor grad_output, Tensor x, Tensor result, OptionalTensor ties,
                            int64_t axes) {
  return reduce_backward(TieGradient{}, grad_output, x, result, ties, axes);
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("reduce_sum_forward", TORCH_BOX(&reduce<Sum>));
  m.impl("reduce_mean_forward", TORCH_BOX(&reduce<Mean>));
  m.impl("reduce_max_forward", TORCH_BOX(&reduce<Max>));
  m.impl("reduce_min_forward", TORCH_BOX(&reduce<Min>));
  m.impl("reduce_max_forward_with_ties", TORCH_BOX(&reduce_with_ties<Max>));
  m.impl("reduce_min_forward_with_ties", TORCH_BOX(&reduce_with_ties<Min>));
  m.impl("reduce_even_backward", TORCH_BOX(&reduce_uniform_backward));
  m.impl("reduce_ties_backward", TORCH_BOX(&reduce_ties_backward));
}

}  // namespace paddle_ops
