// Partitions a Pattern's matrices into tiles, one per task. With a reduction the partition depends
// only on the shape, so results are bitwise identical for any thread count.
#pragma once

#include <numeric>

#include "core/pattern.h"
#include "cpu/tuning.h"

namespace paddle_ops::cpu {

enum class Strategy {
  // One run per segment, with its broadcast values in registers. For a single value, and for a
  // value per long plane or row.
  kSegments,
  // Broadcast values and states are expanded to arrays of the tile's width, which a run reads with
  // the data. For channels-last, a value per element, and short planes such as 7 x 7 in a half
  // type.
  kColumns,
};

struct Tiling : Pattern {
  Strategy strategy;
  int64_t tile_segments;          // whole segments in a tile
  int64_t tiles_per_segment = 1;  // above 1 for long segments
  int64_t rows_per_merged_row = 1;
  int64_t tile_rows, tile_count_y, tile_count_x;

  // `state_width` is 0 if nothing is reduced.
  Tiling(const Pattern& pattern, DType io_dtype, int state_width, int broadcast_count,
         int64_t threads)
      : Pattern(pattern) {
    const bool reduces = state_width > 0, has_wide_state = state_width > kMaxNarrowStateWidth;
    const bool has_register_pressure = has_high_register_pressure(state_width, broadcast_count);
    const bool by_segments =
        segments == 1 || inner >= get_min_segment_length(io_dtype, has_wide_state, broadcast_count);
    strategy = by_segments ? Strategy::kSegments : Strategy::kColumns;
    by_segments
        ? tile_by_segments(has_wide_state)
        : tile_by_columns(reduces, has_register_pressure, reduces ? kReducingThreads : threads);
    tile_rows = std::min(tile_rows, rows);
    tile_count_y = ceil_div(rows, tile_rows);
    tile_count_x = ceil_div(segments, tile_segments) * tiles_per_segment;
  }

  // Returns the distance from an element to the one to prefetch.
  int64_t get_prefetch_distance(int64_t row_block_size) const {
    const bool is_sequential =
        row_block_size == 1 && (tile_count_x == 1 || get_broadcast_width() > 2 * kBufferElements);
    if (strategy == Strategy::kSegments || rows <= row_block_size || is_sequential)
      return kPrefetchDistance;
    const int64_t block_elements = row_block_size * rows_per_merged_row * get_column_count();
    return ceil_div<int64_t>(kPrefetchDistance, block_elements) * block_elements;
  }

  // Returns the number of values that a task stores for each broadcast input.
  int64_t get_broadcast_width() const {
    return tile_segments * (strategy == Strategy::kSegments ? 1 : inner * rows_per_merged_row);
  }
  int64_t get_tile_count() const { return get_matrix_count() * tile_count_y * tile_count_x; }
  int64_t get_tile_numel() const {
    return tile_rows * tile_segments * ceil_div(inner, tiles_per_segment);
  }
  int64_t get_partial_count() const { return repeats * tile_count_y * tiles_per_segment; }

 private:
  int64_t get_min_segment_length(DType io_dtype, bool has_wide_state, int broadcast_count) const {
    if (has_wide_state && rows >= kMinRowsForWideStateColumns) return kMinWideStateSegmentLength;
    if (broadcast_count > kMaxBroadcastInputsPerRow * rows) return kMinFewRowsSegmentLength;
    if (!is_half(io_dtype) || rows < kMinRowsForColumns) return kMinSegmentLength;
    return inner % kTileAlignment ? kMinUnalignedHalfSegmentLength : kMinHalfSegmentLength;
  }

  void tile_by_segments(bool has_wide_state) {
    const int64_t min_rows =
        has_wide_state ? std::min(rows, ceil_div(kElementsPerWidePartial, inner)) : 1;
    tiles_per_segment = ceil_div(inner, kTaskElements);
    tile_segments = std::clamp<int64_t>(kTaskElements / (inner * min_rows), 1,
                                        std::min(segments, kBufferElements));
    tile_rows = std::max<int64_t>(1, kTaskElements / (tile_segments * inner));
  }

  // Given enough rows, wider tiles have higher bandwidth.
  void tile_by_columns(bool reduces, bool has_register_pressure, int64_t threads) {
    const int64_t min_rows =
        std::min(rows, has_register_pressure && reduces
                           ? std::max(kMinReducingTileRows, kElementsPerWidePartial / inner)
                       : reduces ? std::max(kMinReducingTileRows, kElementsPerPartial / inner)
                                 : kMinTileRows);
    const int64_t elements_per_thread = std::max(kTaskElements, numel() / threads);
    const int64_t max_width =
        std::clamp(elements_per_thread / min_rows, kMinTileWidth,
                   has_register_pressure ? kMaxHighPressureTileWidth : kMaxTileWidth);
    const int64_t balanced_segments = ceil_div(segments, ceil_div(segments, max_width / inner));
    tile_segments =
        std::min(segments, ceil_div(balanced_segments, kTileAlignment) * kTileAlignment);
    if (tile_segments == segments) merge_rows();
    const int64_t task_elements =
        std::min(elements_per_thread, reduces ? kMaxReducingTaskElements : kMaxTaskElements);
    const int64_t max_length = reduces ? kMaxTermsPerState * rows_per_merged_row : rows;
    const int64_t min_tile_count = ceil_div(
        rows, std::max(min_rows, std::min(max_length, task_elements / (tile_segments * inner))));
    // There are few tasks, so a count that is not a multiple of `threads` would leave threads idle.
    const int64_t unit =
        threads / std::gcd(threads, get_matrix_count() * ceil_div(segments, tile_segments));
    const int64_t balanced = ceil_div(min_tile_count, unit) * unit;
    const bool can_balance = min_tile_count > unit && balanced * min_rows <= rows;
    tile_rows =
        ceil_div(ceil_div(rows, can_balance ? balanced : min_tile_count), rows_per_merged_row) *
        rows_per_merged_row;
  }

  void merge_rows() {
    const int64_t aligned = kTileAlignment / std::gcd(get_column_count(), kTileAlignment);
    const int64_t step = aligned * get_column_count() <= kBufferElements ? aligned : 1;
    const int64_t target_rows =
        std::min(kMinTileWidth / get_column_count(), rows / kMinMergedRows) / step * step;
    rows_per_merged_row = std::min(std::max(target_rows, step), rows);
  }
};

struct Tile {
  int64_t first;  // flat index of the top left element
  int64_t rows, segments, segment_length;
  int64_t first_value, partial_index;

  Tile(const Tiling& t, int64_t tile_index) {
    const int64_t x = tile_index % t.tile_count_x, y = tile_index / t.tile_count_x % t.tile_count_y;
    const int64_t matrix = tile_index / t.tile_count_x / t.tile_count_y;
    const int64_t preceding_tile_count = x % t.tiles_per_segment;
    const int64_t segment = x / t.tiles_per_segment * t.tile_segments;
    const int64_t max_length = t.tiles_per_segment == 1 ? t.inner : kTaskElements;
    first = (matrix * t.rows + y * t.tile_rows) * t.get_column_count() + segment * t.inner +
            preceding_tile_count * max_length;
    rows = std::min(t.tile_rows, t.rows - y * t.tile_rows);
    segments = std::min(t.tile_segments, t.segments - segment);
    segment_length = std::min(max_length, t.inner - preceding_tile_count * max_length);
    first_value = matrix % t.groups * t.segments + segment;
    partial_index =
        (matrix / t.groups * t.tile_count_y + y) * t.tiles_per_segment + preceding_tile_count;
  }
};

}  // namespace paddle_ops::cpu
