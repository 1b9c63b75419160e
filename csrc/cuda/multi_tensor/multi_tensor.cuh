// CUDA's multi-tensor loop. The tensors' addresses are passed in the kernel's arguments.
#pragma once

#include "cuda/map/tuning.h"
#include "cuda/multi_tensor/batch.h"
#include "cuda/runtime.cuh"

namespace paddle_ops::cuda {

// Packs of x and of y in flight per thread.
constexpr int kMultiTensorUnroll = 4;

template <class T, int N>
struct alignas(N * sizeof(T)) AlignedArray {
  T at[N];
};

template <class F, class X, class Y>
struct MultiTensorUpdate {
  using A = Compute<X>;
  static constexpr int kLanes = kPackBytes / std::max(sizeof(X), sizeof(Y));
  static constexpr uint32_t kTileElements = kThreads * kMultiTensorUnroll * kLanes;

  F functor;
  Scalar scalar;
  TensorBatch batch;

  LANE_FN void run(uint32_t block, uint32_t thread) const {
    const TensorTile tile = batch.get_tile(block, kTileElements);
    X* const x = reinterpret_cast<X*>(tile.x) + tile.first;
    const Y* const y = reinterpret_cast<const Y*>(tile.y) + tile.first;
    const bool aligned = reinterpret_cast<uintptr_t>(x) % (kLanes * sizeof(X)) == 0 &&
                         reinterpret_cast<uintptr_t>(y) % (kLanes * sizeof(Y)) == 0;
    if (aligned && tile.count % kLanes == 0) return update<kLanes>(x, y, tile.count, thread);
#pragma unroll 1
    for (uint32_t k = thread; k < tile.count; k += kThreads * kMultiTensorUnroll)
      update<1>(x, y, tile.count, k);
  }

  // Updates kMultiTensorUnroll packs of N elements, kThreads packs apart, starting at pack `first`.
  template <int N>
  LANE_FN void update(X* x, const Y* y, uint32_t count, uint32_t first) const {
    AlignedArray<X, N> xs[kMultiTensorUnroll];
    AlignedArray<Y, N> ys[kMultiTensorUnroll];
#pragma unroll
    for (int u = 0; u < kMultiTensorUnroll; ++u) {
      const uint32_t k = first + u * kThreads;
      if (k >= count / N) continue;
      xs[u] = reinterpret_cast<const AlignedArray<X, N>*>(x)[k];
      ys[u] = reinterpret_cast<const AlignedArray<Y, N>*>(y)[k];
    }
    const A value = scalar.load<A>();
#pragma unroll
    for (int u = 0; u < kMultiTensorUnroll; ++u) {
      const uint32_t k = first + u * kThreads;
      if (k >= count / N) continue;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        xs[u].at[j] = narrow<X>(functor.forward(MathPolicy<false, false>{}, widen<A>(xs[u].at[j]),
                                                widen<A>(ys[u].at[j]), value));
      }
      reinterpret_cast<AlignedArray<X, N>*>(x)[k] = xs[u];
    }
  }
};

template <class Update>
__global__ void __launch_bounds__(kThreads)
    multi_tensor_kernel(const __grid_constant__ Update update) {
  static_assert(sizeof update <= 4096);
  update.run(blockIdx.x, threadIdx.x);
}

template <class F>
void multi_tensor_apply(const F& functor, std::span<TensorPair> all, const Scalar& scalar,
                        const LaunchContext& context) {
  for_each_dtype_pair(all, [&]<class X, class Y>(X, Y, std::span<const TensorPair> pairs) {
    using Update = MultiTensorUpdate<F, X, Y>;
    Update update{functor, scalar};
    for_each_batch(pairs, Update::kTileElements, update.batch, [&] {
      launch(multi_tensor_kernel<Update>, update.batch.blocks, kThreads, 0, context, update);
    });
  });
}

}  // namespace paddle_ops::cuda
