// Pack's counterpart for an operand of DType::Bit, which is dense: eight lanes are one byte. In
// mode kUnaligned a pack is still a byte, but some bytes straddle two matrices.
#pragma once

#include "cuda/pack.cuh"

namespace paddle_ops::cuda {

template <class A>
struct BitPack {
  static constexpr int N = 8;
  using Gathered = BitPack;
  uint32_t flags;

  template <int U>
  static LANE_FN void load_full(const Accessor& operand, uint32_t first, uint32_t stride,
                                uint32_t count, BitPack (&packs)[U]) {
    uint32_t offset[U];
    operand.get_offsets(first, stride, offset);
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (u < count) packs[u].flags = reinterpret_cast<const uint8_t*>(operand.data)[offset[u] / N];
    }
  }

  LANE_FN void load(const Accessor& operand, PackIndex index) {
    uint32_t offset[N];
    operand.get_offsets(index.first, index.step, offset);
    flags = 0;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const uint32_t bit = operand.origin + offset[j];
      if (index.valid >> j & 1) flags |= (operand.data[bit / 8] >> bit % 8 & 1) << j;
    }
  }

  LANE_FN void decode(const Accessor&, A (&values)[N]) const {
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = flags >> j & 1 ? 1 : 0;
  }

  template <bool IsFull>
  static LANE_FN void store(const Accessor& operand, PackIndex index, const A (&values)[N]) {
    if (operand.mode == Accessor::kAbsent) return;
    uint32_t flags = 0;
#pragma unroll
    for (int j = 0; j < N; ++j) flags |= (values[j] != 0) << j;
    if (operand.mode == Accessor::kWide) {
      operand.data[operand.get_offset(index.first) / N] = flags;
      return;
    }
    // Threads share bytes of the zeroed mask. Atomics are 32 bits wide, and CUDA's memory model
    // does not order them with byte stores, so every write is atomic. The result is
    // order-independent.
    const uint32_t misalignment = reinterpret_cast<uintptr_t>(operand.data) % 4;
    const auto set_bits = [&](uint32_t element, uint32_t bits) {
      const uint32_t bit = 8 * misalignment + operand.origin + operand.get_offset(element);
      atomicOr(reinterpret_cast<uint32_t*>(operand.data - misalignment) + bit / 32,
               bits << bit % 32);
    };
    flags &= index.valid;
    if (IsFull || operand.mode == Accessor::kUnaligned) {
      set_bits(index.first, flags);
    } else {
#pragma unroll 1
      for (; flags; flags &= flags - 1) set_bits(index.first + (__ffs(flags) - 1) * index.step, 1);
    }
  }
};

}  // namespace paddle_ops::cuda
