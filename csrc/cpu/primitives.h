// The CPU's lane primitives, on GCC and Clang vector types. The compiler flags set the width:
// this source is built into one library for each instruction set.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "core/types.h"

namespace paddle_ops {

#if defined(__AVX512F__)
#define PADDLE_OPS_X86(name) _mm512_##name
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
#define PADDLE_OPS_X86(name) _mm256_##name
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::type;

// Returns lane 0 of a vector, or the scalar itself.
template <class V>
auto get_first_lane(V v) {
  if constexpr (std::is_arithmetic_v<V>)
    return v;
  else
    return v[0];
}

template <class V>
using Element = decltype(get_first_lane(V{}));

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);

template <class V>
using Signed = Vector<std::conditional_t<sizeof(Element<V>) == 4, int32_t, int64_t>, kLanes<V>>;

template <class V>
using Unsigned = Vector<std::make_unsigned_t<Element<Signed<V>>>, kLanes<V>>;

template <class To, class From>
LANE_FN To reinterpret(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V, class Number>
LANE_FN V splat(Number value) {
  return static_cast<Element<V>>(value) - V{};  // subtracting keeps -0
}

template <class V, class Lane>
LANE_FN V from_lanes(Lane lane) {
  return [&]<int... K>(std::integer_sequence<int, K...>) INLINED {
    return V{static_cast<Element<V>>(lane(K))...};
  }(std::make_integer_sequence<int, kLanes<V>>{});
}

template <class V>
LANE_FN Signed<V> get_lane_indices() {
  return from_lanes<Signed<V>>([](int k) { return k; });
}

template <class Mask>
LANE_FN bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(reinterpret<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(reinterpret<__m256i>(mask));
#else
  const auto words = reinterpret<Vector<uint64_t>>(mask);
  return words[0] | words[1];
#endif
}

// Guards fast paths, so the branch is predicted to be true.
template <class Mask>
LANE_FN bool all(Mask mask) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return __builtin_expect(_mm256_movemask_epi8(reinterpret<__m256i>(mask)) == -1, true);
#else
  return __builtin_expect(!any(!mask), true);
#endif
}

template <class Mask, class V>
LANE_FN V select(Mask mask, V a, V b) {
  return mask ? a : b;
}

template <class V>
LANE_FN V absolute(V x) {
  return reinterpret<V>(reinterpret<Unsigned<V>>(x) & ~reinterpret<Unsigned<V>>(splat<V>(-0.0)));
}

// a * b + c with the product exact.
template <class V>
LANE_FN V fused_multiply_add(V a, V b, V c) {
#ifdef PADDLE_OPS_X86
  if constexpr (sizeof(a[0]) == 4)
    return PADDLE_OPS_X86(fmadd_ps)(a, b, c);
  else
    return PADDLE_OPS_X86(fmadd_pd)(a, b, c);
#else
#ifdef __SSE2__  // no such instruction, but float64 holds a product of floats exactly
  if constexpr (sizeof(a[0]) == 4) {
    return from_lanes<V>([&](int k) { return double{a[k]} * b[k] + c[k]; });
  }
#endif
  return from_lanes<V>([&](int k) { return std::fma(a[k], b[k], c[k]); });
#endif
}

// a * b + c, fused only if the instruction set supports it.
template <class V>
LANE_FN V mul_add(V a, V b, V c) {
#if defined(__SSE2__) && !defined(__FMA__)
  return a * b + c;
#else
  return fused_multiply_add(a, b, c);
#endif
}

template <class V>
LANE_FN V fast_divide(V a, V b) {
  return a / b;
}

template <bool ApproximateMath, class V>
LANE_FN V reciprocal(V x) {
  return 1 / x;
}

template <bool ApproximateMath, class V>
LANE_FN V square_root(V x) {
#if defined(__AVX512F__)
  // The sqrt instruction takes 20 to 30 cycles on Intel cores. This is within 1 ulp: each
  // Goldschmidt iteration doubles the precision of a 14-bit estimate.
  V estimate;
  if constexpr (sizeof(x[0]) == 4)
    estimate = _mm512_rsqrt14_ps(x);
  else
    estimate = _mm512_rsqrt14_pd(x);
  V root = x * estimate, half_inverse = estimate * splat<V>(0.5);
  for (int step = 0; step < (sizeof(x[0]) == 8 ? 2 : !ApproximateMath); ++step) {
    const V error = fused_multiply_add(-root, half_inverse, splat<V>(0.5));
    root = fused_multiply_add(root, error, root),
    half_inverse = fused_multiply_add(half_inverse, error, half_inverse);
  }
  root = fused_multiply_add(fused_multiply_add(-root, root, x), half_inverse, root);
  return (x == 0) | (estimate == 0) ? x : root;
#elif defined(PADDLE_OPS_X86)
  if constexpr (sizeof(x[0]) == 4)
    return PADDLE_OPS_X86(sqrt_ps)(x);
  else
    return PADDLE_OPS_X86(sqrt_pd)(x);
#else
  return from_lanes<V>([&](int k) { return std::sqrt(x[k]); });
#endif
}

template <class V>
LANE_FN V reciprocal_square_root(V x) {
  return 1 / square_root<false>(x);
}

template <class V>
LANE_FN V round_to_integer(V x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(x[0]) == 4)
    return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC);
  else
    return _mm512_roundscale_pd(x, _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  if constexpr (sizeof(x[0]) == 4)
    return _mm256_round_ps(x, _MM_FROUND_NO_EXC);
  else
    return _mm256_round_pd(x, _MM_FROUND_NO_EXC);
#else
  return from_lanes<V>([&](int k) { return std::rint(x[k]); });
#endif
}

#ifdef __AVX512F__
// x clamped to [-1, 1], and -1 for NaN.
template <class V>
LANE_FN V clamp_to_unit_range(V x) {
  if constexpr (sizeof(x[0]) == 4)
    return _mm512_min_ps(_mm512_max_ps(x, splat<V>(-1)), splat<V>(1));
  else
    return _mm512_min_pd(_mm512_max_pd(x, splat<V>(-1)), splat<V>(1));
}

// x * 2^n, for any integral, infinite or NaN n.
template <class V>
LANE_FN V scale_by_power_of_two(V x, V n) {
  if constexpr (sizeof(x[0]) == 4)
    return _mm512_scalef_ps(x, n);
  else
    return _mm512_scalef_pd(x, n);
}
#endif

// The larger or the smaller of each pair, and NaN where either is.
template <bool IsMax, class V>
LANE_FN V select_extremum(V a, V b) {
#ifdef __AVX512F__  // these return b if either is NaN; the compiler would not fuse the blend
  if constexpr (std::is_same_v<Element<V>, float>) {
    const auto is_ordered = _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q);
    return IsMax ? _mm512_mask_max_ps(a, is_ordered, a, b)
                 : _mm512_mask_min_ps(a, is_ordered, a, b);
  }
#endif
  const V ordered = IsMax ? (a > b ? a : b) : (a < b ? a : b);
  return a != a ? a : ordered;
}

// Lane k of the result is lane index[k] of v.
template <class V>
LANE_FN V permute(V v, Signed<V> index) {
#ifdef __clang__
  return from_lanes<V>([&](int k) { return v[index[k]]; });
#else
  return __builtin_shuffle(v, index);
#endif
}

// The even (Parity 0) or odd lanes of a, followed by those of b.
template <int Parity, class V>
LANE_FN V deinterleave_lanes(V a, V b) {
#ifdef __clang__
  return [&]<int... K>(std::integer_sequence<int, K...>) {
    return __builtin_shufflevector(a, b, (2 * K + Parity)...);
  }(std::make_integer_sequence<int, kLanes<V>>{});
#else
  return __builtin_shuffle(a, b, get_lane_indices<V>() * 2 + Parity);
#endif
}

}  // namespace paddle_ops
