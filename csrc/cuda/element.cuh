// Converts single elements and pairs of half types between their dtype and the compute type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/primitives.cuh"

namespace paddle_ops {

LANE_FN float2 widen_pair(uint32_t word, Half) {
  return __half22float2(reinterpret<__half2>(word));
}

LANE_FN float2 widen_pair(uint32_t word, BFloat16) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

LANE_FN uint32_t narrow_pair(float a, float b, Half) {
  return reinterpret<uint32_t>(__floats2half2_rn(a, b));
}

LANE_FN uint32_t narrow_pair(float a, float b, BFloat16) {
  return reinterpret<uint32_t>(__floats2bfloat162_rn(a, b));
}

template <class A, class T>
LANE_FN A widen(T value) {
  if constexpr (sizeof(T) == 2)
    return widen_pair(value.bits, T{}).x;
  else
    return value;
}

template <class T, class A>
LANE_FN T narrow(A value) {
  if constexpr (sizeof(T) == 2)
    return {static_cast<uint16_t>(narrow_pair(value, 0, T{}))};
  else
    return value;
}

// An element whose compute type is A. load() and decode() are separate, so that several loads can
// be in flight.
template <class A>
struct RawElement {
  Unsigned<A> bits;

  LANE_FN void load(const void* data, DType dtype, int64_t offset) {
    using Narrow = std::conditional_t<sizeof(A) == 8, uint32_t, uint16_t>;
    if (dtype == kDType<A>)
      bits = static_cast<const Unsigned<A>*>(data)[offset];
    else
      bits = static_cast<const Narrow*>(data)[offset];
  }

  LANE_FN A decode(DType dtype) const {
    if (dtype == kDType<A>) return reinterpret<A>(bits);
    if constexpr (sizeof(A) == 8) return __uint_as_float(bits);
    return (dtype == DType::F16 ? widen_pair(bits, Half{}) : widen_pair(bits, BFloat16{})).x;
  }
};

template <class A>
LANE_FN A load_element(Array array, int64_t index) {
  RawElement<A> raw;
  raw.load(array.data, array.dtype, index * array.stride);
  return raw.decode(array.dtype);
}

template <class A>
LANE_FN void store_element(Array array, int64_t index, A value) {
  const auto store = [&]<class T>(T) {
    static_cast<T*>(array.data)[index * array.stride] = narrow<T>(value);
  };
  if (array.dtype == kDType<A>) return store(A{});
  if constexpr (sizeof(A) == 8)
    store(float{});
  else
    array.dtype == DType::F16 ? store(Half{}) : store(BFloat16{});
}

}  // namespace paddle_ops
