// The tuning constants of the CPU's loops, in elements. They were measured on Zen 5, except those
// for prefetching, wide states and high register pressure, which were measured on Zen 3.
#pragma once

#include <algorithm>
#include <cstdint>

namespace paddle_ops::cpu {

constexpr int kPrefetchDistance = 768;     // any larger, and three operands overflow a 32 KiB cache
constexpr int64_t kBufferElements = 2048;  // several buffers fit the L1 cache
constexpr int64_t kElementsPerThread = 32768;  // amortizes waking a thread
constexpr int64_t kMinInPlaceRunLength = 8;    // shorter runs are faster through a buffer

// The minimum segment lengths for Strategy::kSegments. A run's last, partial vector is expensive in
// compute-bound loops, as for half types; there kColumns is used from kMinRowsForColumns rows.
constexpr int64_t kMinSegmentLength = 40, kMinHalfSegmentLength = 64,
                  kMinUnalignedHalfSegmentLength = 192;
constexpr int64_t kMinRowsForColumns = 4;

constexpr int64_t kTaskElements = 32768;
constexpr int64_t kMaxTaskElements = 32 * kTaskElements,
                  kMaxReducingTaskElements = 8 * kTaskElements;
constexpr int64_t kMinTileWidth = 512;
constexpr int64_t kMaxTileWidth = 32768;  // its broadcast values fit the L2 cache
constexpr int64_t kTileAlignment = 16;

// Wider states are expensive to merge and store. With enough rows, short segments use kColumns,
// which merges the states once for all rows.
constexpr int kMaxNarrowStateWidth = 2;
constexpr int64_t kMinWideStateSegmentLength = 512, kMinRowsForWideStateColumns = 8,
                  kElementsPerWidePartial = 512;

// With many arrays of broadcast values and states, tiles are narrowed to fit the L1 cache, and a
// reducing pass loads the arrays once per row block.
constexpr bool has_high_register_pressure(int state_width, int broadcast_count) {
  return state_width > kMaxNarrowStateWidth || broadcast_count + state_width > 4;
}
constexpr int64_t kMaxHighPressureTileWidth = 1024, kRowBlockSize = 4;

// Each row amortizes expanding kMaxBroadcastInputsPerRow inputs to columns. With more inputs,
// segments of at least kMinFewRowsSegmentLength use kSegments.
constexpr int64_t kMaxBroadcastInputsPerRow = 2, kMinFewRowsSegmentLength = 16;

// Updates of one state form a dependency chain, through memory if it is wide, so a run keeps
// several.
constexpr int get_independent_state_count(int state_width) {
  return std::clamp(state_width & ~1, 1, 4);
}

// Rows amortize a tile's setup, and keep the partial states under 2% of a half-precision tensor.
constexpr int64_t kMinTileRows = 16, kMinReducingTileRows = 64, kElementsPerPartial = 128;
constexpr int64_t kMaxTermsPerState = 512;  // accumulated in the compute type
constexpr int64_t kMinMergedRows = 8;       // rows that must remain after merging

// A reduction is always partitioned for this thread count, so that its result is deterministic.
constexpr int64_t kReducingThreads = 16;

// The minimum sizes for transposing an input that has a different memory order.
constexpr int64_t kMinTransposeAxisSize = 8, kMinTransposeElementCount = 1 << 12;

}  // namespace paddle_ops::cpu
