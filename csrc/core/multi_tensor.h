// Multi-tensor apply: x = functor.forward(x, y, scalar) for many pairs of dense arrays.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "core/pass.h"

#ifdef __CUDACC__
#include "cuda/element.cuh"
#else
#include "cpu/element.h"
#endif

namespace paddle_ops {

struct TensorPair {
  char* x;
  const char* y;
  int64_t count;
  DType x_dtype, y_dtype;  // y_dtype converts to x's compute dtype
};

// A one-element tensor of any floating-point dtype, or `number` if element.data is null.
struct Scalar {
  Array element;
  double number;

  template <class A>
  LANE_FN A load() const {
    if (!element.data) return number;
    return element.dtype == DType::F64 ? load_element<double>(element, 0)
                                       : load_element<float>(element, 0);
  }
};

// Calls body(X{}, Y{}, pairs) for each combination of x_dtype and y_dtype. Reorders `pairs`.
template <class Body>
void for_each_dtype_pair(std::span<TensorPair> pairs, Body body) {
  while (!pairs.empty()) {
    const DType x_dtype = pairs[0].x_dtype, y_dtype = pairs[0].y_dtype;
    const auto matching_end = std::partition(
        pairs.begin(), pairs.end(),
        [&](const TensorPair& pair) { return pair.x_dtype == x_dtype && pair.y_dtype == y_dtype; });
    const std::span<const TensorPair> matching_pairs(pairs.begin(), matching_end);
    with_float_type(x_dtype, [&]<class X>(X) {
      with_float_type(y_dtype, [&]<class Y>(Y) {
        if constexpr (can_convert(kDType<Y>, kDType<Compute<X>>)) body(X{}, Y{}, matching_pairs);
      });
    });
    pairs = pairs.subspan(matching_pairs.size());
  }
}

}  // namespace paddle_ops
