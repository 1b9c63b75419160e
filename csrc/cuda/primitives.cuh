// CUDA's lane primitives: a lane is one scalar, and a mask is a bool.
#pragma once

#include "core/values.h"

namespace paddle_ops {

template <class V>
using Element = V;

template <class V>
using Signed = std::conditional_t<sizeof(V) == 4, int32_t, int64_t>;

template <class V>
using Unsigned = std::make_unsigned_t<Signed<V>>;

template <class To, class From>
LANE_FN To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class Number>
LANE_FN V splat(Number value) {
  return static_cast<V>(value);
}

LANE_FN bool any(bool mask) { return mask; }
LANE_FN bool all(bool mask) { return mask; }

// A branchless mask ? a : b. The compiler would branch around an expensive operand of `?:`.
LANE_FN float select(bool mask, float a, float b) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p;}"
      : "+f"(a)
      : "f"(b), "r"(uint32_t{mask}));
  return a;
}

LANE_FN double select(bool mask, double a, double b) { return mask ? a : b; }

template <class V>
LANE_FN V absolute(V x) {
  return fabs(x);
}

template <class V>
LANE_FN V fused_multiply_add(V a, V b, V c) {
  return fma(a, b, c);
}

template <class V>
LANE_FN V mul_add(V a, V b, V c) {
  return fused_multiply_add(a, b, c);
}

// Within 2 ulp, for a normal divisor whose reciprocal is normal too.
LANE_FN float fast_divide(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  return a * inverse;
}

LANE_FN double fast_divide(double a, double b) { return a / b; }

// Flushes a subnormal input to 0.
LANE_FN float hardware_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp. A subnormal result is 0.
LANE_FN float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <bool ApproximateMath, class V>
LANE_FN V square_root(V x) {
  if constexpr (ApproximateMath) asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return ApproximateMath ? x : sqrt(x);
}

template <bool ApproximateMath, class V>
LANE_FN V reciprocal(V x) {
  if constexpr (ApproximateMath) asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return ApproximateMath ? x : 1 / x;
}

// Within 2 ulp.
template <class V>
LANE_FN V reciprocal_square_root(V x) {
  return rsqrt(x);
}

template <class V>
LANE_FN V round_to_integer(V x) {
  return rint(x);
}

// The larger or the smaller, and NaN where either is.
template <bool IsMax, class V>
LANE_FN V select_extremum(V a, V b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, float>) {
    if constexpr (IsMax)
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    else
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return (IsMax ? a > b : a < b) || a != a ? a : b;
}

template <class A>
LANE_FN A shuffle_xor(A value, uint32_t stride) {
  return __shfl_xor_sync(~0u, value, stride);
}

template <class A, int N>
LANE_FN Values<A, N> shuffle_xor(const Values<A, N>& values, uint32_t stride) {
  return generate<N>([&](auto k) { return shuffle_xor(values.at[k], stride); });
}

// Reduces over a thread group of `group_size` adjacent threads, a power of two, and returns the
// result to each. All threads of the warp must call it.
template <class A, class Combine>
LANE_FN A all_reduce_in_group(A total, uint32_t group_size, Combine combine) {
#pragma unroll 1
  for (uint32_t stride = group_size / 2; stride; stride /= 2)
    total = combine(total, shuffle_xor(total, stride));
  return total;
}

}  // namespace paddle_ops
