// The loader for passes with low register pressure: each thread loads its broadcast values, and a
// few rows at a time, directly into registers.
#pragma once

#include "cuda/map/lanes.cuh"

namespace paddle_ops::cuda {

template <class K>
struct RegisterLoader {
  struct Shared {};

  // Processes the thread's full packs, which end before row `end`, and returns its next row.
  static LANE_FN uint32_t run(Lanes<K>& lanes, const ThreadMap<K::kLanes>& thread_map, uint32_t end,
                              Shared&) {
    const auto& arguments = lanes.arguments;
    const Tiling& t = arguments.tiling;
    uint32_t row = thread_map.get_first_full_row(t);
    typename K::template Loads<typename K::PerElementPack, K::kUnroll> packs;
    const auto load_rows = [&] {
      if (row >= end) return;
      uint32_t count = 1;
      static_for<K::kUnroll - 1>([&](auto u) { count += row + (u + 1) * t.row_step < end; });
      K::template for_each_input<false>([&](auto k, auto) {
        K::template PackFor<k>::load_full(arguments.operands[k], thread_map.get_index(t, row),
                                          t.row_step * t.columns, count, packs.template get<k>());
      });
    };

    load_rows();  // issued first, so that the two load latencies overlap
    if (K::P::kBroadcastSlots && thread_map.has_elements(t))
      load_broadcast_inputs(lanes, thread_map.get_broadcast_pack(t));
#pragma unroll 1
    while (row < end) {
      static_for<K::kUnroll>([&](auto u) {
        if (u > 0 && row >= end) return;
        lanes.decode(packs, u);
        lanes.process_full_pack(thread_map.get_index(t, row));
        row += t.row_step;
      });
      load_rows();
    }
    return row;
  }

 private:
  static LANE_FN void load_broadcast_inputs(Lanes<K>& lanes, PackIndex index) {
    K::template for_each_input<true>([&](auto k, auto) {
      typename K::Number values[K::kLanes];
      K::BroadcastPack::read(lanes.arguments.operands[k], index, values);
      lanes.set_input(k, values);
    });
#pragma unroll
    for (int j = 0; j < K::kLanes; ++j)
      prepare_broadcast_inputs(lanes.arguments.pass, lanes.inputs[j]);
  }
};

}  // namespace paddle_ops::cuda
