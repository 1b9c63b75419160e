// `number` is the exponent if `y` is None. `axis` is the first axis of the lower-rank operand.
#include "ops/pow.h"

#include "bindings/elementwise.h"

namespace paddle_ops {
namespace {

std::array<Argument, 2> align_operands(Argument x, Argument y, int64_t axis) {
  (x.rank() < y.rank() ? x : y).first_axis = axis;
  return {x, y};
}

// Returns 2 * number if ScalarExponentPow supports that exponent.
std::optional<int> get_twice_exponent(const OptionalTensor& y, double number) {
  if (y || std::ranges::count(kSpecializedExponents, number) == 0) return {};
  return static_cast<int>(2 * number);
}

// On a CPU, branching on the exponent costs as much as the power, so common exponents get
// specialized loops. A GPU is memory-bound either way.
template <int TwiceExponent, int... Others>
Tensor run_scalar_exponent_forward(const Tensor& x, int twice_exponent, DType dtype) {
  if constexpr (kIsCpu) {
    if (twice_exponent == TwiceExponent)
      return run_forward(ScalarExponentPow<std::integral_constant<int, TwiceExponent>>{}, {x},
                         dtype);
    if constexpr (sizeof...(Others) > 0)
      return run_scalar_exponent_forward<Others...>(x, twice_exponent, dtype);
  }
  return run_forward(ScalarExponentPow<int>{{}, twice_exponent}, {x}, dtype);
}

Tensor pow_forward(Tensor x, OptionalTensor y, double number, int64_t axis, int64_t dtype) {
  if (const auto twice_exponent = get_twice_exponent(y, number))
    return run_scalar_exponent_forward<4, 1, 6, -1, -2, -4>(x, *twice_exponent,
                                                            dtype_from_code(dtype));
  return run_forward(Pow{}, align_operands(x, {y, number}, axis), dtype_from_code(dtype));
}

Tensor integer_pow_forward(Tensor x, OptionalTensor y, int64_t number, int64_t axis) {
  Argument exponent(y, 0);
  exponent.integer = number;
  const auto operands = align_operands(x, exponent, axis);
  // The loop would truncate an exponent of more than 32 bits.
  PADDLE_OPS_CHECK(operands[0].dtype != DType::I32 || number == static_cast<int32_t>(number),
                   "the exponent is ", number, "; expected a value that fits x's dtype int32");
  return run_forward(IntegerPow{}, operands, operands[0].dtype);
}

std::tuple<OptionalTensor, OptionalTensor> pow_backward(Tensor grad_output, Tensor x,
                                                        OptionalTensor y, double number,
                                                        int64_t axis, int64_t output_mask) {
  if (const auto twice_exponent = get_twice_exponent(y, number))
    return {
        run_backward(ScalarExponentPow<int>{{}, *twice_exponent}, {x, grad_output}, output_mask)[0],
        {}};
  const auto [base, exponent] = align_operands(x, {y, number}, axis);
  return std::tuple_cat(
      run_backward(Pow{{}, has_bit(output_mask, 1)}, {base, exponent, grad_output}, output_mask));
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("elementwise_pow_forward", TORCH_BOX(&pow_forward));
  m.impl("elementwise_pow_integers", TORCH_BOX(&integer_pow_forward));
  m.impl("elementwise_pow_backward", TORCH_BOX(&pow_backward));
}

}  // namespace paddle_ops
