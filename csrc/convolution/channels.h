// Adjacent channels of one position, which a thread loads or stores in one access.
#pragma once

#include "core/partials.h"

// The CPU runs these kernels only to test them, so it keeps loops rolled and functions
// out of line, which halves their compile time.
#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define BLOCK_FN LANE_FN
#else
#define UNROLLED
#define ROLLED
#define BLOCK_FN __attribute__((noinline))
#endif

namespace paddle_ops::convolution {

// load() and widen() are separate, so that several loads can be in flight.
template <class T, int Width>
struct alignas(sizeof(T) * Width) Channels {
  using A = Compute<T>;
  static constexpr bool kHasPairs = sizeof(T) == 2 && Width > 1;
  std::conditional_t<kHasPairs, uint32_t, T> words[kHasPairs ? Width / 2 : Width];

  // Gives zeros, and accesses no memory, unless `is_valid`.
  LANE_FN void load(const T* data, uint32_t offset, bool is_valid) {
    *this = {};
    if (is_valid) *this = *reinterpret_cast<const Channels*>(data + offset);
  }

  LANE_FN void store(T* data, uint32_t offset, bool is_valid = true) const {
    if (is_valid) *reinterpret_cast<Channels*>(data + offset) = *this;
  }

  LANE_FN Values<A, Width> widen() const {
    Values<A, Width> values;
    UNROLLED for (int k = 0; k < Width; ++k) {
#ifdef __CUDACC__
      if constexpr (kHasPairs)
        values.at[k] = k % 2 ? widen_pair(words[k / 2], T{}).y : widen_pair(words[k / 2], T{}).x;
      else
        values.at[k] = paddle_ops::widen<A>(words[k]);
#else
      values.at[k] = load_element<A>({const_cast<Channels*>(this), kDType<T>}, k);
#endif
    }
    return values;
  }

  static LANE_FN Channels narrow(const A* values) {
    Channels result;
    UNROLLED for (int k = 0; k < Width; ++k) {
#ifdef __CUDACC__
      if constexpr (!kHasPairs)
        result.words[k] = paddle_ops::narrow<T>(values[k]);
      else if (k % 2)
        result.words[k / 2] = narrow_pair(values[k - 1], values[k], T{});
#else
      store_element<A>({&result, kDType<T>}, k, values[k]);
#endif
    }
    return result;
  }
};

// A weight or a bias, whose dtype is known at run time.
#ifdef __CUDACC__
template <class A>
using Parameter = RawElement<A>;
#else
template <class A>
struct Parameter {
  A value;

  void load(void* data, DType dtype, int64_t offset) {
    value = load_converted<A>({data, dtype}, offset);
  }
  A decode(DType) const { return value; }
};
#endif

// Keeps a global address in registers. nvcc would otherwise recompute it for each access.
template <class T>
LANE_FN T* pin_address(T* address) {
#ifdef __CUDACC__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

template <class A>
LANE_FN A add_product(A sum, A a, A b) {
#ifdef __CUDACC__
  return mul_add(a, b, sum);
#else
  return sum + a * b;
#endif
}

template <class T>
LANE_FN void prefetch_to_l2(const T* data, uint32_t offset, bool is_valid) {
#ifdef __CUDACC__
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(data + offset),
      "r"(+is_valid));
#endif
}

}  // namespace paddle_ops::convolution
