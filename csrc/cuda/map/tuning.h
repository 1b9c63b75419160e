// The tuning constants of CUDA's map loop, measured on an H100.
#pragma once

#include "core/pass.h"

namespace paddle_ops::cuda {

constexpr int kThreads = 256, kWarpSize = 32;
constexpr int kPackBytes = 16, kPacksPerLine = 8;

// Packs in flight per AsyncCopyLoader thread, over all inputs.
constexpr int kAsyncPacksInFlight = 8;

// A pass's compile-time launch configuration. A *step* is one pack for each thread of a block.
struct KernelConfig {
  bool uses_async_copy;  // AsyncCopyLoader, or else RegisterLoader
  int element_bytes;     // the maximum over the per-element operands
  int lanes;             // elements in a pack
  int blocks_per_sm;
  // The remaining fields apply to RegisterLoader.
  int unroll;          // steps whose loads are issued together
  int min_steps;       // amortize a thread's setup
  int reducing_steps;  // also amortize its reduction
};

// An H100 needs about 32 KiB of loads in flight per SM. A kernel with many live registers has fewer
// threads, so each must load more. `is_expensive` marks a compute-heavy pass.
constexpr KernelConfig make_kernel_config(Roles roles, int state_width, bool is_expensive,
                                          int element_bytes) {
  const int broadcast_count = std::popcount(roles.broadcast);
  const int lanes = roles.bit_masks ? 8 : kPackBytes / element_bytes;
  const int loaded_bytes = std::popcount(roles.get_per_element_slots() & roles.get_input_slots()) *
                           lanes * element_bytes;
  if (!roles.bit_masks && (state_width > 1 || broadcast_count > 2)) {
    const int live_registers =
        (std::min(broadcast_count, 5) + state_width) * lanes * std::max(4, element_bytes) / 4;
    return {true, element_bytes, lanes, live_registers <= 40 ? 3 : 2};
  }
  if (state_width > 1 || (roles.bit_masks && element_bytes > 2)) {
    const int unroll = loaded_bytes <= 32 ? 4 : loaded_bytes <= 64 ? 2 : 1;
    return {false, element_bytes, lanes, element_bytes == 8 ? 1 : 2, unroll, unroll, 32};
  }
  const int unroll = loaded_bytes <= 16 && !is_expensive ? 4 : loaded_bytes <= 48 ? 2 : 1;
  const int blocks = roles.outputs > 1 || broadcast_count > 1 ? 3 : 4;
  return {false,
          element_bytes,
          lanes,
          blocks,
          unroll,
          is_expensive ? 4 : unroll,
          is_expensive ? 12 : 8};
}

// The minimum segment lengths for Strategy::kLongSegments: with too few rows to merge, and with any
// number of rows.
constexpr int64_t kMinLongSegmentLength = 4096,
                  kMinVeryLongSegmentLength = 8 * kMinLongSegmentLength;
constexpr int64_t kMinMergedRows = 16;  // rows that must remain after merging

// The minimum packs per segment for Strategy::kShortSegments. An unaligned segment, whose length is
// not a multiple of the pack size, needs per-element accesses at both ends.
constexpr int64_t kMinGroupPacks = 4, kMinUnalignedReducingGroupPacks = 20,
                  kMinUnalignedGroupPacks = 60;
constexpr int64_t kUnalignedGroupSteps = 3, kMinUnalignedGroupSize = 8;

// Merging rows multiplies the partial states. Each must still cover this many elements.
constexpr int64_t kElementsPerPartial = 128, kElementsPerStripedPartial = 16;
constexpr int64_t kMinRowsForLineAlignment = 64;  // after merging up to cache line alignment
constexpr int64_t kMinDataToPartialsRatio = 64;   // in bytes
// For wider states that ratio would leave a small problem too few blocks; they use up to a few MiB.
constexpr int64_t kMaxNarrowStateWidth = 2;

// Threads along y share their columns' partial states, so a reduction raises thread_count_y: more
// for segments shorter than a warp, and most for a problem that barely fills the GPU.
constexpr int64_t kMaxThreadsY = 4, kMaxShortSegmentThreadsY = 8, kSmallProblemThreadsY = 32;
constexpr int64_t kSmallProblemSteps = 8, kMinRowsForSmallProblemThreadsY = 256;
constexpr int64_t kMaxUnsplitSteps = 8;  // never split between tiles
constexpr int64_t kMinWaveCount = 3;     // fewer waves of reducing blocks are merged into one

// An async-copy kernel reuses its broadcast values over a matrix of at least kMinAsyncRows rows.
// With fewer rows, thread groups process segments of up to kMaxAsyncGroupPacks packs, if they fill
// 1 / kAsyncGroupOccupancyDivisor of the GPU.
constexpr int64_t kMinAsyncRows = 8, kMaxAsyncGroupPacks = 2048, kAsyncGroupSteps = 16,
                  kAsyncGroupOccupancyDivisor = 4;

// Steps per async-copy tile when there are many waves. kAsyncReducingSteps has the value for 32-bit
// and 64-bit types, then the value for half types.
constexpr int64_t kAsyncSteps = 12, kAsyncReducingSteps[] = {48, 128}, kMinAsyncSteps = 4;

// The cost model of an async-copy tile: its setup and each table of broadcast values, in steps.
constexpr int64_t kAsyncSetupSteps = 3, kAsyncReducingTableSteps = 3;
constexpr int64_t kSaturatingThreadCount = 700;  // fewer threads on an SM take the same time
constexpr int64_t kMinAsyncThreadsX = 16, kNarrowTilePenaltyPercent = 3;

constexpr int kFinalizeThreads = 1024, kFinalizeTermsPerThread = 4, kFinalizeAdjacentValues = 4;

// The minimum sizes for transposing an input that has a different memory order.
constexpr int64_t kMinTransposeAxisSize = 16, kMinTransposeElementCount = 1 << 18;

}  // namespace paddle_ops::cuda
