// The map kernel. One instantiation per pass and element size supports every layout and dtype
// combination.
#pragma once

#include "cuda/map/async_copy_loader.cuh"
#include "cuda/map/register_loader.cuh"
#include "cuda/map/tile_reduce.cuh"

namespace paddle_ops::cuda {

template <class K>
__global__ void __launch_bounds__(kThreads, K::kBlocksPerSm)
    map_kernel(const __grid_constant__ MapArguments<typename K::P> arguments) {
  using Loader = std::conditional_t<K::kUsesAsyncCopy, AsyncCopyLoader<K>, RegisterLoader<K>>;
  __shared__ union {
    typename Loader::Shared loader;
    typename TileReducer<K>::Shared reducer;
  } shared;
  static_assert(sizeof shared <= 48 << 10, "too many held inputs or states for shared memory");

  const Tiling& t = arguments.tiling;
  const ThreadMap<K::kLanes> thread_map(
      t, arguments.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x, threadIdx.x);
  Lanes<K> lanes(arguments);
  const uint32_t end = arguments.has_full_packs ? thread_map.get_full_rows_end(t) : 0;
  lanes.process_edge_packs(thread_map, Loader::run(lanes, thread_map, end, shared.loader));
  if constexpr (K::P::kReducedSlots != 0) {
    if (!arguments.reduces) return;
    if (K::kUsesAsyncCopy && t.strategy != Strategy::kShortSegments)
      __syncthreads();  // the loader no longer uses the shared memory
    TileReducer<K>{arguments, thread_map}.reduce(lanes.states, shared.reducer);
  }
}

}  // namespace paddle_ops::cuda
