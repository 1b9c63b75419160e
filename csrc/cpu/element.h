// Loads and stores single elements, converting between their dtype and the compute type A.
#pragma once

#include "cpu/memory.h"

namespace paddle_ops {

template <class A>
A load_converted(Array array, int64_t index) {
  A value;
  with_float_type(array.dtype, [&]<class T>(T) {
    value = cpu::load<Vector<Compute<T>>>(static_cast<const T*>(array.data) + index * array.stride,
                                          1)[0];
  });
  return value;
}

template <class A>
void store_converted(Array array, int64_t index, A value) {
  with_float_type(array.dtype, [&]<class T>(T) {
    T* const at = static_cast<T*>(array.data) + index * array.stride;
    if constexpr (sizeof(T) == 2)
      at->bits = cpu::narrow(splat<cpu::Floats>(value), T{})[0];
    else
      *at = value;
  });
}

// Inlines the common case of dtype A, where a call per element would dominate a finalize op.
template <class A>
LANE_FN A load_element(Array array, int64_t index) {
  if (array.dtype != kDType<A>) return load_converted<A>(array, index);
  return static_cast<const A*>(array.data)[index * array.stride];
}

template <class A>
LANE_FN void store_element(Array array, int64_t index, A value) {
  if (array.dtype != kDType<A>) return store_converted(array, index, value);
  static_cast<A*>(array.data)[index * array.stride] = value;
}

}  // namespace paddle_ops
