// A map kernel's arguments, and the types derived from its pass.
#pragma once

#include "cuda/map/bit_pack.cuh"
#include "cuda/map/thread_map.h"

namespace paddle_ops::cuda {

template <class P>
struct MapArguments {
  Tiling tiling;
  P pass;
  bool has_full_packs;  // no operand needs per-element accesses
  bool is_dense;        // per-element operands are contiguous, and the inputs among them aligned
  bool reduces, is_reversed, follows_finalize;
  void* partials;
  Accessor operands[P::kInputs + P::kOutputs];
};

// A is the compute type, and Bytes the largest element size of the per-element operands.
template <class PassType, class A, int Bytes>
struct MapTypes {
  using P = PassType;
  using Number = A;
  static constexpr int kBytes = Bytes;
  static constexpr KernelConfig kConfig =
      make_kernel_config(P::get_roles(), P::Reduction::kWidth, P::kHasFastPath, Bytes);
  static constexpr int kLanes = kConfig.lanes, kUnroll = kConfig.unroll,
                       kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr bool kUsesAsyncCopy = kConfig.uses_async_copy;
  static constexpr int kNarrow = std::is_integral_v<A> ? sizeof(A) : sizeof(A) / 2;

  using PerElementPack = Pack<A, kLanes, Bytes, kNarrow>;
  using BroadcastPack = Pack<A, kLanes, sizeof(A), kNarrow>;
  template <int Slot>
  using PackFor = std::conditional_t<has_bit(P::kBitMaskSlots, Slot), BitPack<A>, PerElementPack>;

  // The loaded packs of each input. The compiler eliminates the array that a slot does not use.
  template <class PackType, int Count>
  struct Loads {
    PackType packs[P::kInputs][Count];
    BitPack<A> bits[P::kInputs][Count];

    template <int Slot>
    LANE_FN auto& get() {
      if constexpr (has_bit(P::kBitMaskSlots, Slot))
        return bits[Slot];
      else
        return packs[Slot];
    }
  };

  // Calls body(slot, index among such inputs) for the broadcast inputs, or for the others.
  template <bool IsBroadcast, class Body>
  static LANE_FN void for_each_input(Body body) {
    constexpr unsigned kMask = IsBroadcast ? P::kBroadcastSlots : ~P::kBroadcastSlots;
    static_for<P::kInputs>([&](auto k) {
      if constexpr (has_bit(kMask, k))
        body(k, std::integral_constant<int, std::popcount(kMask & ((1u << k) - 1))>{});
    });
  }
};

}  // namespace paddle_ops::cuda
