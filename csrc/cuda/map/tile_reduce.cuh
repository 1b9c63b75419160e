// Combines the states of a block's threads, in a fixed order, into one for each segment.
#pragma once

#include "core/partials.h"
#include "cuda/map/arguments.cuh"

namespace paddle_ops::cuda {

template <class K>
class TileReducer {
  using P = typename K::P;
  using A = typename K::Number;
  using R = typename P::Reduction;
  using State = typename R::template State<A>;
  static constexpr int N = K::kLanes, kPlaneStride = kThreads * N;

 public:
  struct Shared {
    A columns[R::kWidth ? R::kWidth * kPlaneStride : 1];
  };

  LANE_FN TileReducer(const MapArguments<P>& arguments, const ThreadMap<N>& thread_map)
      : t(arguments.tiling),
        thread_map(thread_map),
        partials(static_cast<A*>(arguments.partials)),
        outputs(arguments.operands + P::kInputs) {}

  LANE_FN void reduce(const State (&lanes)[N], Shared& shared) const {
    if (t.strategy == Strategy::kShortSegments) return reduce_thread_group(lanes);
    if (!K::kUsesAsyncCopy && !partials && t.thread_count_y == 1 && t.inner.divisor == 1)
      return write_lanes(lanes);
    A* const columns = shared.columns;
    if (thread_map.tile_row < t.thread_count_y) {
      A* const thread_states =
          columns + thread_map.tile_row * t.tile_columns.divisor + thread_map.tile_column;
#pragma unroll
      for (int j = 0; j < N; ++j)
        write_planes(thread_states + j * thread_map.step, kPlaneStride, lanes[j]);
    }
    __syncthreads();
    if (t.thread_count_y > 1) reduce_columns(columns);
    reduce_segments(columns);
  }

 private:
  static LANE_FN State read(const A* at) { return read_planes<A, R::kWidth>(at, kPlaneStride); }

  static LANE_FN State combine_in_group(State state, uint32_t group_size) {
    return all_reduce_in_group(state, group_size,
                               [](State a, State b) { return R::combine(a, b); });
  }

  LANE_FN void reduce_thread_group(const State (&lanes)[N]) const {
    State state = lanes[0];
#pragma unroll
    for (int j = 1; j < N; ++j) state = R::combine(state, lanes[j]);
    state = combine_in_group(state, t.thread_count_x.divisor);
    // Each matrix is one partial result of one value, with the same flat index.
    if (thread_map.tile_column == 0 && thread_map.tile_row == 0)
      write(state, 0, thread_map.tile.matrix);
  }

  // Requires each lane's state to contain all terms of its value.
  LANE_FN void write_lanes(const State (&lanes)[N]) const {
    if (thread_map.tile_row > 0) return;
    const uint32_t first = thread_map.tile.matrix * t.columns;
    const PackIndex index =
        clip<N>(first + thread_map.column, thread_map.step, first, first + t.columns);
    R::for_each_field([&](auto field) {
      A results[N];
#pragma unroll
      for (int j = 0; j < N; ++j) results[j] = field.project(field.get(lanes[j]));
      K::BroadcastPack::template store<false>(outputs[field.kOutput], index, results);
    });
  }

  // Writes each column's state to the first row.
  LANE_FN void reduce_columns(A* columns) const {
    const uint32_t width = t.tile_columns.divisor;
    for (uint32_t c = threadIdx.x; c < width; c += blockDim.x) {
      State state = read(columns + c);
#pragma unroll 4
      for (uint32_t row = 1; row < t.thread_count_y; ++row)
        state = R::combine(state, read(columns + row * width + c));
      write_planes(columns + c, kPlaneStride, state);
    }
    __syncthreads();
  }

  LANE_FN void reduce_segments(const A* columns) const {
    const TileSegments segments(t, thread_map.tile);
    const uint32_t group_size = t.threads_per_segment, log2_group_size = __ffs(group_size) - 1;
    const uint32_t thread_rank = threadIdx.x & (group_size - 1);
    // All threads of a warp iterate together, because they shuffle.
#pragma unroll 1
    for (uint32_t k = threadIdx.x; (k & ~31u) >> log2_group_size < segments.count;
         k += blockDim.x) {
      const bool is_valid = k >> log2_group_size < segments.count;
      const TileSegment segment = segments.at(t, k >> log2_group_size);
      State state = R::template identity<A>();
      if (is_valid) {
        for (uint32_t c = segment.begin + thread_rank; c < segment.end; c += group_size)
          state = R::combine(state, read(columns + c));
      }
      state = combine_in_group(state, group_size);
      if (thread_rank || !is_valid) continue;
      write(state, segment.partial_index, segment.value);
      if (segment.clears_next_partial)
        write(R::template identity<A>(), segment.partial_index + 1, segment.value);
    }
  }

  LANE_FN void write(const State& state, uint32_t partial_index, uint32_t value) const {
    if (partials)
      return write_planes(partials + int64_t{partial_index} * t.value_count + value,
                          int64_t{t.partial_count} * t.value_count, state);
    R::for_each_field([&](auto field) {
      const Accessor& output = outputs[field.kOutput];
      if (output.data)
        store_element<A>({output.data, output.dtype}, value, field.project(field.get(state)));
    });
  }

  const Tiling& t;
  const ThreadMap<N>& thread_map;
  A* const partials;  // null if partial_count is 1 and the results go to the outputs
  const Accessor* const outputs;
};

}  // namespace paddle_ops::cuda
