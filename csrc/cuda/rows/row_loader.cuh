// Copies consecutive rows to shared memory, in 16-byte packs for any row length where the strides
// allow.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/pack.cuh"
#include "cuda/rows/tiling.cuh"

namespace paddle_ops::cuda {

// An operand of the row loops. Dense ones are indexed in 64 bits.
template <class T>
struct RowLoader {
  Accessor operand;
  bool is_dense;

  RowLoader() = default;
  RowLoader(const Layout& layout, int slot, OffsetCalculator::AxisSet axis_set)
      : operand(layout, slot, 16 / sizeof(T), axis_set),
        is_dense(OffsetCalculator(layout, slot, axis_set).is_dense()) {}

  // Starts copying elements [first, first + count), where `first` is a multiple of the pack size.
  // Shifts uses extra registers to vectorize misaligned half types, which is profitable for x.
  template <bool Shifts = false>
  LANE_FN void copy_async(int64_t first, uint32_t count, T* tile) const {
    constexpr int N = 16 / sizeof(T);
    const T* const data = reinterpret_cast<const T*>(operand.data);
    const auto get_pack_address = [&](uint32_t k) {
      return is_dense ? data + first + k : data + operand.get_offset(first + k);
    };
    uint32_t packed = 0;
    if (operand.mode == Accessor::kWide) {
      packed = count / N * N;
#pragma unroll 1
      for (uint32_t k = threadIdx.x * N; k < packed; k += kRowThreads * N)
        __pipeline_memcpy_async(tile + k, get_pack_address(k), 16);
    } else if constexpr (Shifts && sizeof(T) == 2) {
      if (operand.mode == Accessor::kUnaligned) packed = count / N * N;
      constexpr int kPacks = 3, kPackStride = kRowThreads * N;
#pragma unroll 1
      for (uint32_t k = threadIdx.x * N; k < packed; k += kPacks * kPackStride) {
        UnalignedHalves<N> loads[kPacks];
        Raw<4> packs[kPacks] = {};
#pragma unroll
        for (int u = 0; u < kPacks; ++u) {
          if (k + u * kPackStride < packed)
            loads[u].load(get_pack_address(k + u * kPackStride), packs[u].word);
        }
#pragma unroll
        for (int u = 0; u < kPacks; ++u) {
          if (k + u * kPackStride >= packed) break;
          loads[u].shift(packs[u].word);
          *reinterpret_cast<Raw<4>*>(tile + k + u * kPackStride) = packs[u];
        }
      }
    }
    if (packed == count) return;
    constexpr int kBatchSize = sizeof(T) == 2 ? 16 : 4;
    const T* const base = is_dense ? data + first : data;
#pragma unroll 1
    for (uint32_t k = packed + threadIdx.x; k < count; k += kBatchSize * kRowThreads) {
      uint32_t offset[kBatchSize];
      operand.get_offsets(is_dense ? k : first + k, kRowThreads, offset);
      const auto for_each = [&](auto body) {
#pragma unroll
        for (int j = 0; j < kBatchSize; ++j) {
          if (k + j * kRowThreads < count) body(tile[k + j * kRowThreads], offset[j]);
        }
      };
      if constexpr (sizeof(T) == 2) {  // too narrow for an async copy, so issue all loads first
        for_each([&](T&, uint32_t& word) { word = __ldg(&base[word].bits); });
        for_each([&](T& to, uint32_t word) { to.bits = word; });
      } else {
        for_each(
            [&](T& to, uint32_t from) { __pipeline_memcpy_async(&to, base + from, sizeof(T)); });
      }
    }
  }
};

LANE_FN void wait_for_async_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace paddle_ops::cuda
