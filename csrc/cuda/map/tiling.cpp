#include "cuda/map/tiling.h"

#include <numeric>

namespace paddle_ops::cuda {
namespace {

// Computes the fields of a Tiling.
class Planner {
 public:
  Planner(Tiling& tiling, const Pattern& pattern, const KernelConfig& kernel, int state_width,
          int sm_count)
      : t(tiling),
        p(pattern),
        kernel(kernel),
        lanes(kernel.lanes),
        state_width(state_width),
        sm_count(sm_count),
        wave_size(sm_count * kernel.blocks_per_sm),
        is_small(pattern.numel() < wave_size * kThreads * lanes * kSmallProblemSteps) {}

  void plan() {
    t.strategy = choose_strategy();
    t.has_matrix_per_segment() ? use_matrix_per_segment() : merge_rows();
    if (t.strategy == Strategy::kShortSegments)
      set_width(t.columns / lanes), set_steps(t.rows);
    else if (kernel.uses_async_copy)
      choose_async_tiles();
    else
      set_width(get_register_threads_x()), set_steps(get_register_steps());
    count_blocks_and_partials();
  }

 private:
  Strategy choose_strategy() const {
    if (get_group_size()) return Strategy::kShortSegments;
    const int64_t rows_per_merged_row = get_rows_to_align(lanes);
    const int64_t min_rows =
        (kernel.uses_async_copy ? kMinAsyncRows : kMinMergedRows) * rows_per_merged_row;
    const int64_t long_segment =
        p.rows < min_rows ? kMinLongSegmentLength : kMinVeryLongSegmentLength;
    if (p.get_matrix_count() == 1 && (p.segments == 1 || p.inner >= long_segment))
      return Strategy::kLongSegments;
    if (p.get_matrix_count() * p.rows == 1) return Strategy::kBlocked;
    const bool matrices_align = p.get_matrix_count() == 1 || p.get_matrix_size() % lanes == 0;
    return matrices_align && can_merge_rows(rows_per_merged_row) ? Strategy::kBlocked
                                                                 : Strategy::kStriped;
  }

  // Returns 0 if thread groups do not suit the shape or would not fill the GPU.
  int64_t get_group_size() const {
    if (p.get_matrix_count() > 1) return 0;
    return kernel.uses_async_copy ? get_async_group_size() : get_register_group_size();
  }

  int64_t get_register_group_size() const {
    const int64_t packs = p.inner / lanes;
    const bool is_unaligned = p.inner % lanes;
    const int64_t min_packs = !is_unaligned ? kMinGroupPacks
                              : state_width ? kMinUnalignedReducingGroupPacks
                                            : kMinUnalignedGroupPacks;
    const bool is_uneven = packs < kPacksPerLine && packs != kMinGroupPacks;
    if (p.rows > 1 || p.inner >= kMinLongSegmentLength || packs < min_packs || is_uneven) return 0;
    const int64_t steps = is_unaligned ? kUnalignedGroupSteps : std::max(2, kernel.min_steps);
    const int64_t min_size = is_unaligned ? kMinUnalignedGroupSize : packs < kPacksPerLine ? 2 : 4;
    const int64_t size =
        std::clamp<int64_t>(std::bit_floor<uint64_t>(packs / steps), min_size, kWarpSize);
    return p.segments * size >= wave_size * kThreads ? size : 0;
  }

  int64_t get_async_group_size() const {
    const int64_t packs = p.inner / lanes, group_count = p.segments * p.rows;
    if (p.rows >= kMinAsyncRows || packs < kMinGroupPacks || packs >= kMaxAsyncGroupPacks) return 0;
    int64_t size =
        std::clamp<int64_t>(std::bit_floor<uint64_t>(packs / kAsyncGroupSteps), 2, kWarpSize);
    while (size < kWarpSize && size * 2 <= packs && group_count * size < wave_size * kThreads)
      size *= 2;
    return group_count * size >= wave_size * kThreads / kAsyncGroupOccupancyDivisor ? size : 0;
  }

  // Returns the smallest number of rows whose total size is a multiple of `elements`.
  int64_t get_rows_to_align(int64_t elements) const {
    return elements / std::gcd(p.get_column_count(), elements);
  }

  bool can_merge_rows(int64_t rows_per_merged_row,
                      int64_t elements_per_partial = kElementsPerPartial) const {
    return rows_per_merged_row == 1 || !state_width ||
           p.rows * p.inner >= elements_per_partial * rows_per_merged_row;
  }

  void use_matrix_per_segment() {
    const int64_t threads_x = t.strategy == Strategy::kShortSegments ? get_group_size() : kWarpSize;
    t.matrix_size = p.inner;
    p.repeats = p.rows, p.groups = p.segments, p.segments = 1;
    t.columns = p.inner = threads_x * lanes;
    const int64_t leading_padding =
        p.get_matrix_count() > 1 && t.matrix_size % lanes ? lanes - 1 : 0;
    t.rows = ceil_div(t.matrix_size + leading_padding, p.inner);
  }

  void merge_rows() {
    const int64_t rows_to_align_lines = get_rows_to_align(kPacksPerLine * lanes);
    if (t.strategy == Strategy::kStriped) {  // keeps a warp's accesses coalesced
      t.rows_per_merged_row =
          std::clamp<int64_t>(kThreads * lanes / p.get_column_count(), 1, p.rows);
      while (!can_merge_rows(t.rows_per_merged_row, kElementsPerStripedPartial))
        t.rows_per_merged_row /= 2;
    } else if (p.rows >= kMinRowsForLineAlignment * rows_to_align_lines &&
               can_merge_rows(kPacksPerLine * rows_to_align_lines) &&
               p.get_column_count() * rows_to_align_lines > kWarpSize * lanes) {
      t.rows_per_merged_row = rows_to_align_lines;
    } else {
      t.rows_per_merged_row = std::min(get_rows_to_align(lanes), p.rows);
    }
    t.matrix_size = p.get_matrix_size();
    t.rows = ceil_div<int64_t>(p.rows, t.rows_per_merged_row);
    t.columns = p.get_column_count() * t.rows_per_merged_row;
  }

  // Without a reduction, full rows have the highest bandwidth.
  int64_t get_threads_y() const {
    if (!state_width) return 1;
    if (p.inner < kWarpSize && is_small && t.rows >= kMinRowsForSmallProblemThreadsY &&
        t.strategy != Strategy::kStriped)
      return kSmallProblemThreadsY;
    const int64_t max_threads = p.inner < kWarpSize ? kMaxShortSegmentThreadsY : kMaxThreadsY;
    return std::clamp<int64_t>(std::bit_floor(t.rows / 4), 1, max_threads);
  }

  // Returns thread_count_x for tiles of equal width, rounded up to whole cache lines.
  static int64_t balance_width(int64_t packs, int64_t max_width) {
    if (packs <= max_width) return packs;
    return ceil_div<int64_t>(ceil_div(packs, ceil_div(packs, max_width)), kPacksPerLine) *
           kPacksPerLine;
  }

  int64_t get_register_threads_x() const {
    const int64_t packs = ceil_div<int64_t>(t.columns, lanes),
                  threads_x = balance_width(packs, kThreads / get_threads_y());
    // Tiles of whole segments write one partial state per segment, which matters for short
    // segments.
    const int64_t packs_per_period = p.inner / std::gcd(p.inner, lanes);
    const bool trims = state_width && threads_x < packs && packs_per_period <= threads_x &&
                       std::min<int64_t>(t.rows, p.inner) < kMaxUnsplitSteps;
    return trims ? threads_x - threads_x % packs_per_period : threads_x;
  }

  void set_width(int64_t threads_x) {
    const int64_t packs = ceil_div<int64_t>(t.columns, lanes);
    t.thread_count_x = threads_x;
    t.thread_count_y = t.strategy == Strategy::kShortSegments
                           ? 1
                           : std::min<int64_t>(kThreads / threads_x, t.rows);
    t.tile_columns = threads_x * lanes;
    t.tile_count_x = ceil_div(packs, threads_x);
    const bool splits_segments = threads_x < packs && threads_x * lanes % p.inner != 0;
    t.tiles_per_segment = splits_segments ? ceil_div(p.inner - 1, threads_x * lanes) + 1 : 1;
  }

  int64_t get_min_steps_for_partials(int64_t threads_y, int64_t tiles_per_segment) const {
    const int64_t state_bytes = state_width * std::max(4, kernel.element_bytes);
    return ceil_div(kMinDataToPartialsRatio * tiles_per_segment * state_bytes,
                    threads_y * p.inner * kernel.element_bytes);
  }

  // Reducing blocks are expensive, and with few waves of long blocks wave quantization matters.
  int64_t get_reducing_steps() const {
    const int64_t total_steps = ceil_div(t.rows, t.thread_count_y);
    if (total_steps <= kMaxUnsplitSteps) return total_steps;
    const int64_t min_steps = get_min_steps_for_partials(t.thread_count_y, t.tiles_per_segment);
    const int64_t tile_column_count = p.get_matrix_count() * t.tile_count_x.divisor;
    const int64_t steps =
        std::max(min_steps, std::clamp<int64_t>(tile_column_count * total_steps / wave_size,
                                                kernel.unroll, kernel.reducing_steps));
    const int64_t blocks = tile_column_count * ceil_div(total_steps, steps);
    const bool is_uneven =
        blocks > wave_size && blocks < kMinWaveCount * wave_size && tile_column_count <= wave_size;
    return is_uneven ? ceil_div(total_steps, wave_size / tile_column_count) : steps;
  }

  // Async-copy blocks have a high setup cost (kAsyncSetupSteps), so the grid is small and wave
  // quantization matters. Chooses the cheapest of several tile widths and heights.
  void choose_async_tiles() {
    const int64_t packs = ceil_div<int64_t>(t.columns, lanes);
    const int64_t max_steps = state_width ? kAsyncReducingSteps[lanes == 8] : kAsyncSteps;
    const int64_t min_width = t.has_matrix_per_segment() ? kWarpSize : kMinAsyncThreadsX;
    int64_t min_cost = INT64_MAX, best_threads_x = 0, best_steps = 0;
    for (int64_t max_width = kThreads; max_width >= min_width; max_width /= 2) {
      const int64_t threads_x = balance_width(packs, max_width),
                    threads_y = std::min<int64_t>(kThreads / threads_x, t.rows);
      const int64_t tile_column_count = p.get_matrix_count() * ceil_div(packs, threads_x),
                    total_steps = ceil_div<int64_t>(t.rows, threads_y);
      const int64_t steps_for_partials =
          state_width <= kMaxNarrowStateWidth
              ? get_min_steps_for_partials(threads_y, 1 + (p.inner > 1))
              : 0;
      const int64_t min_steps = std::min(total_steps, std::max(kMinAsyncSteps, steps_for_partials));
      int64_t waves = ceil_div(tile_column_count * total_steps, max_steps * wave_size);
      if (waves <= kMinWaveCount) waves = 1;
      for (const int64_t target_block_count :
           {waves * wave_size, (waves + 1) * wave_size, waves * wave_size - sm_count}) {
        const int64_t tile_count_y = std::max<int64_t>(1, target_block_count / tile_column_count);
        const int64_t steps = std::max(min_steps, ceil_div(total_steps, tile_count_y));
        const int64_t cost = estimate_async_cost(threads_x, threads_y, steps,
                                                 tile_column_count * ceil_div(total_steps, steps));
        if (cost < min_cost) min_cost = cost, best_threads_x = threads_x, best_steps = steps;
      }
    }
    set_width(best_threads_x), set_steps(best_steps);
    // A single wave accesses memory sequentially if its tiles' rows are interleaved.
    const int64_t tile_count_y = t.tile_count_y.divisor;
    if (tile_count_y > 1 &&
        p.get_matrix_count() * t.tile_count_x.divisor * tile_count_y <= wave_size)
      t.tile_rows = t.thread_count_y, t.row_step = t.thread_count_y * tile_count_y;
  }

  // Estimates the work of the most heavily loaded SM.
  int64_t estimate_async_cost(int64_t threads_x, int64_t threads_y, int64_t steps,
                              int64_t blocks) const {
    const int64_t segments = std::min(threads_x * lanes, ceil_div(threads_x * lanes, p.inner) + 1);
    const int64_t setup_steps =
        kAsyncSetupSteps +
        segments * (state_width ? kAsyncReducingTableSteps : 1) / (kWarpSize * lanes);
    const int64_t blocks_on_sm = ceil_div(blocks, sm_count),
                  rounds = ceil_div<int64_t>(blocks_on_sm, kernel.blocks_per_sm);
    const int64_t threads =
        std::max(blocks_on_sm * threads_x * threads_y, rounds * kSaturatingThreadCount);
    const bool is_narrow = threads_x < kWarpSize && threads_x * lanes < t.columns;
    return threads * (steps + setup_steps) * (100 + is_narrow * kNarrowTilePenaltyPercent);
  }

  // Short tiles give the best load balance.
  int64_t get_register_steps() const {
    if (state_width) return get_reducing_steps();
    return kernel.min_steps * (t.strategy == Strategy::kStriped ? 2 : 1);
  }

  void set_steps(int64_t steps) {
    t.tile_count_y = ceil_div<int64_t>(t.rows, steps * t.thread_count_y);
    t.tile_rows =
        ceil_div(ceil_div(t.rows, t.tile_count_y.divisor), t.thread_count_y) * t.thread_count_y;
    t.row_step = t.thread_count_y;
  }

  void count_blocks_and_partials() {
    t.inner = p.inner, t.segments = p.segments, t.groups = p.groups;
    t.value_count = p.get_value_count();
    t.partial_count =
        p.repeats * t.tile_count_y.divisor * t.rows_per_merged_row * t.tiles_per_segment;
    const uint32_t segment_columns = std::min(t.inner.divisor, t.tile_columns.divisor);
    t.threads_per_segment = std::clamp<uint32_t>(std::bit_floor(segment_columns / 4), 1, kWarpSize);
    if (t.strategy == Strategy::kShortSegments) {
      t.threads = kThreads;
      t.blocks = ceil_div(t.partial_count * t.value_count, kThreads / t.thread_count_x.divisor);
    } else {
      t.threads =
          ceil_div<uint32_t>(t.thread_count_x.divisor * t.thread_count_y, kWarpSize) * kWarpSize;
      t.blocks = p.get_matrix_count() * t.tile_count_y.divisor * t.tile_count_x.divisor;
    }
  }

  Tiling& t;
  Pattern p;
  const KernelConfig kernel;
  const int64_t lanes, state_width, sm_count;
  const int64_t wave_size;  // concurrently resident blocks
  const bool is_small;
};

}  // namespace

Tiling::Tiling(const Pattern& pattern, const KernelConfig& kernel, int state_width, int sm_count) {
  Planner(*this, pattern, kernel, state_width, sm_count).plan();
}

}  // namespace paddle_ops::cuda
