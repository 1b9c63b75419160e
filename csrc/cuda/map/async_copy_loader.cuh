// The loader for passes with high register pressure. Each thread has a ring buffer of packs in
// shared memory, which asynchronous copies fill. The block loads and prepares each segment's
// broadcast values once, and shares them through a table.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/map/lanes.cuh"
#include "cuda/runtime.cuh"

namespace paddle_ops::cuda {

template <class K>
class AsyncCopyLoader {
  using P = typename K::P;
  using A = typename K::Number;
  static constexpr int N = K::kLanes, kBroadcastCount = std::popcount(P::kBroadcastSlots),
                       kPerElementCount = P::kInputs - kBroadcastCount;
  static constexpr int kDepth = ceil_div(kAsyncPacksInFlight, kPerElementCount);
  static constexpr int kTableSize = kWarpSize * N;  // refilled if a tile has more segments

  // One element of padding per kWarpSize entries avoids bank conflicts between adjacent threads.
  static constexpr uint32_t pad_index(uint32_t segment) { return segment + segment / kWarpSize; }

 public:
  struct Shared {
    Raw<4> ring[kDepth][kPerElementCount][kThreads];
    A table[kBroadcastCount ? kBroadcastCount : 1][pad_index(kTableSize)];
  };

  // Processes the thread's full packs, which end before row `end`, and returns its next row.
  static LANE_FN uint32_t run(Lanes<K>& lanes, const ThreadMap<N>& thread_map, uint32_t end,
                              Shared& shared) {
    const auto& arguments = lanes.arguments;
    const Tiling& t = arguments.tiling;
    const uint32_t row = thread_map.get_first_full_row(t),
                   count = row < end ? ceil_div(end - row, t.row_step) : 0;
    uint32_t index = thread_map.get_index(t, row), stride = t.row_step * t.columns;
    if (arguments.is_reversed) index += (count - 1) * stride, stride = -stride;

    const auto copy_async = [&](uint32_t step, uint32_t first, uint32_t ring_index) {
      if (step < count) {
        K::template for_each_input<false>([&](auto k, auto input_index) {
          K::PerElementPack::copy_async(arguments.operands[k], first,
                                        shared.ring[ring_index][input_index][threadIdx.x]);
        });
      }
      __pipeline_commit();
    };
    if (!arguments.follows_finalize) wait_for_preceding_kernels();
#pragma unroll 1
    for (uint32_t step = 0; step < kDepth; ++step) copy_async(step, index + step * stride, step);
    wait_for_preceding_kernels();
    if constexpr (kBroadcastCount > 0) load_broadcast_inputs(lanes, thread_map, shared);

    const auto process_rows = [&]<bool Dense>() {
      uint32_t ring_index = 0;
#pragma unroll 1
      for (uint32_t step = 0; step < count;
           ++step, index += stride, ring_index = ring_index + 1 < kDepth ? ring_index + 1 : 0) {
        if constexpr (Dense) assume_dense(arguments);
        __pipeline_wait_prior(kDepth - 1);
        typename K::template Loads<typename K::PerElementPack, 1> packs;
        K::template for_each_input<false>([&](auto k, auto input_index) {
          K::PerElementPack::read_copied(arguments.operands[k], index,
                                         shared.ring[ring_index][input_index][threadIdx.x],
                                         packs.packs[k]);
        });
        lanes.decode(packs, 0);
        copy_async(step + kDepth, index + kDepth * stride, ring_index);
        lanes.process_full_pack(index);
      }
    };
    arguments.is_dense ? process_rows.template operator()<true>()
                       : process_rows.template operator()<false>();
    return row + count * t.row_step;
  }

 private:
  // Lets the compiler eliminate the branches on each operand's layout.
  static LANE_FN void assume_dense(const MapArguments<P>& arguments) {
    static_for<P::kInputs + P::kOutputs>([&](auto k) {
      if constexpr (!has_bit(P::kBroadcastSlots | P::kReducedSlots, k)) {
        __builtin_assume(arguments.operands[k].carries == 0);
        if constexpr (k < P::kInputs)
          __builtin_assume(arguments.operands[k].mode == Accessor::kWide);
      }
    });
  }

  static LANE_FN void load_broadcast_inputs(Lanes<K>& lanes, const ThreadMap<N>& thread_map,
                                            Shared& shared) {
    const Tiling& t = lanes.arguments.tiling;
    A broadcast[P::kInputs];
    if (t.has_matrix_per_segment()) {
      uint32_t matrix = thread_map.tile.matrix;
      load_value(lanes.arguments, t.groups.divmod(matrix), broadcast);
#pragma unroll
      for (int j = 0; j < N; ++j)
        K::template for_each_input<true>([&](auto k, auto) { lanes.inputs[j][k] = broadcast[k]; });
      return;
    }
    const TileSegments segments(t, thread_map.tile);
#pragma unroll 1
    for (uint32_t first = 0; first < segments.count; first += kTableSize) {
      if (first) __syncthreads();
#pragma unroll 1
      for (uint32_t k = threadIdx.x; k < std::min(segments.count - first, uint32_t{kTableSize});
           k += blockDim.x) {
        load_value(lanes.arguments, segments.at(t, first + k).value, broadcast);
        K::template for_each_input<true>([&](auto slot, auto input_index) {
          shared.table[input_index][pad_index(k)] = broadcast[slot];
        });
      }
      __syncthreads();
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const uint32_t k =
            segments.find_segment(t, thread_map.column + j * thread_map.step) - first;
        if (k >= kTableSize) continue;
        K::template for_each_input<true>([&](auto slot, auto input_index) {
          lanes.inputs[j][slot] = shared.table[input_index][pad_index(k)];
        });
      }
    }
  }

  // Issues all loads before decoding any, so that their latencies overlap.
  static LANE_FN void load_value(const MapArguments<P>& arguments, uint32_t value, A* broadcast) {
    RawElement<A> raw[P::kInputs];
    K::template for_each_input<true>([&](auto k, auto) {
      const Accessor& operand = arguments.operands[k];
      raw[k].bits = operand.constant;
      if (operand.data) raw[k].load(operand.data, operand.dtype, operand.get_offset(value));
    });
    K::template for_each_input<true>(
        [&](auto k, auto) { broadcast[k] = raw[k].decode(arguments.operands[k].dtype); });
    prepare_broadcast_inputs(arguments.pass, broadcast);
  }
};

}  // namespace paddle_ops::cuda
