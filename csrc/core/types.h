// Element types and helpers that functors and backends share.
#pragma once

#include <cstdint>
#include <type_traits>

// An inlined function on lanes: scalars on CUDA, SIMD vectors on the CPU.
#ifdef __CUDACC__
#define LANE_FN __device__ __forceinline__
#define OUT_OF_LINE_FN static __device__ __noinline__
#else
#define LANE_FN inline __attribute__((always_inline))
// Internal linkage lets the caller keep values in the registers that the function does not use.
#define OUT_OF_LINE_FN static __attribute__((noinline))
#endif

// For lambdas in inner loops, where a call would spill every vector register.
#define INLINED __attribute__((always_inline))

namespace paddle_ops {

enum class DType : uint8_t { Bit, F16, BF16, F32, F64, I32, I64 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_integer(DType dtype) { return dtype == DType::I32 || dtype == DType::I64; }
constexpr DType get_compute_dtype(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

// Returns true if a loop that computes in `compute_dtype` can load and store `dtype`.
constexpr bool can_convert(DType dtype, DType compute_dtype) {
  return get_compute_dtype(dtype) == compute_dtype ||
         (dtype == DType::F32 && compute_dtype == DType::F64);
}

constexpr int get_element_size(DType dtype) {
  if (dtype == DType::Bit) return 1;
  if (is_half(dtype)) return 2;
  return dtype == DType::F32 || dtype == DType::I32 ? 4 : 8;
}

template <class T>
constexpr DType kDType = std::is_same_v<T, Half>       ? DType::F16
                         : std::is_same_v<T, BFloat16> ? DType::BF16
                         : std::is_same_v<T, float>    ? DType::F32
                         : std::is_same_v<T, double>   ? DType::F64
                         : std::is_same_v<T, int32_t>  ? DType::I32
                                                       : DType::I64;

template <class T>
using Compute = std::conditional_t<sizeof(T) == 2, float, T>;

// A strided array whose floating-point dtype is known at run time.
struct Array {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t stride = 1;
};

// Calls body(T{}) with the C++ type of a floating-point dtype.
template <class Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == DType::F16) return body(Half{});
  if (dtype == DType::BF16) return body(BFloat16{});
  if (dtype == DType::F32) return body(float{});
  body(double{});
}

template <class Body>
void with_compute_type(DType compute_dtype, Body body) {
  compute_dtype == DType::F64 ? body(double{}) : body(float{});
}

template <class Body>
void with_integer_type(DType dtype, Body body) {
  dtype == DType::I32 ? body(int32_t{}) : body(int64_t{});
}

template <class Body>
void with_type(DType dtype, Body body) {
  is_integer(dtype) ? with_integer_type(dtype, body) : with_float_type(dtype, body);
}

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// The size of a DType::Bit operand, rounded up to 32-bit words for atomics.
constexpr int64_t get_mask_byte_count(int64_t bits) { return ceil_div<int64_t>(bits, 32) * 4; }

constexpr bool has_bit(unsigned mask, int bit) { return mask >> bit & 1; }

}  // namespace paddle_ops
