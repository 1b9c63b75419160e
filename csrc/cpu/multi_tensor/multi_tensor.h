// The CPU's multi-tensor loop, which partitions the elements evenly among the threads.
#pragma once

#include <vector>

#include "core/launch_context.h"
#include "core/multi_tensor.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace paddle_ops::cpu {

template <class F, class X, class Y, class V>
void update_tensor(const F functor, X* x, const Y* y, V scalar, int64_t count) {
  for_each_vector<V>(count, [&](int64_t at, int lanes) INLINED {
    __builtin_prefetch(x + at + kPrefetchDistance, 1);
    __builtin_prefetch(y + at + kPrefetchDistance);
    const V old = load<V>(x + at, lanes), other = load<V>(y + at, lanes);
    store(x + at, functor.forward(MathPolicy<false, false>{}, old, other, scalar), lanes);
  });
}

template <class F>
void multi_tensor_apply(const F& functor, std::span<TensorPair> all, const Scalar& scalar,
                        const LaunchContext&) {
  for_each_dtype_pair(all, [&]<class X, class Y>(X, Y, std::span<const TensorPair> pairs) {
    const auto value = splat<Vector<Compute<X>>>(scalar.load<Compute<X>>());
    std::vector<int64_t> starts{0};
    for (const TensorPair& pair : pairs) starts.push_back(starts.back() + pair.count);
    parallel_for(starts.back(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t k = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
           starts[k] < end; ++k) {
        const int64_t first = std::max<int64_t>(begin - starts[k], 0);
        update_tensor(functor, reinterpret_cast<X*>(pairs[k].x) + first,
                      reinterpret_cast<const Y*>(pairs[k].y) + first, value,
                      std::min(end - starts[k], pairs[k].count) - first);
      }
    });
  });
}

}  // namespace paddle_ops::cpu
