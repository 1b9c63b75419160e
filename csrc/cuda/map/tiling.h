// Partitions a Pattern's matrices into tiles, one per thread block. A thread owns one pack of the
// tile's columns, with its broadcast values, and iterates over the rows. See docs/kernels.md.
#pragma once

#include "core/fast_divmod.h"
#include "core/pattern.h"
#include "cuda/map/tuning.h"

namespace paddle_ops::cuda {

enum class Strategy : uint8_t {
  // A thread's columns are adjacent. Consecutive rows are *merged* into one until packs are
  // aligned. For a value per channel in either memory format, per element, or along the last axis.
  kBlocked,
  // A thread's columns are thread_count_x apart and accessed individually. For matrices that do not
  // start at a pack boundary, and for too few rows to merge.
  kStriped,
  // Each segment is a separate matrix, one warp wide, that starts at the preceding aligned index.
  // For a single value, and for planes of thousands of elements.
  kLongSegments,
  // Like kLongSegments, but a *thread group* of 2 to 32 threads processes a whole segment, and a
  // block has many groups. For a value per row, with rows of tens to thousands of elements.
  kShortSegments,
};

struct Tiling {
  Strategy strategy;
  uint32_t matrix_size, columns, rows;  // after merging rows
  uint32_t rows_per_merged_row = 1;

  FastDivmod tile_columns, tile_count_x, thread_count_x;
  uint32_t tile_rows, thread_count_y;
  uint32_t row_step;  // between a thread's rows: thread_count_y, unless tiles are interleaved
  FastDivmod tile_count_y;
  uint32_t blocks, threads;

  // A tile writes a partial state for each segment that it intersects: partial_count per value.
  FastDivmod inner, segments, groups;
  uint32_t tiles_per_segment, threads_per_segment, partial_count, value_count;

  // `state_width` is 0 if nothing is reduced.
  Tiling(const Pattern& pattern, const KernelConfig& kernel, int state_width, int sm_count);

  constexpr bool has_matrix_per_segment() const { return strategy >= Strategy::kLongSegments; }
};

}  // namespace paddle_ops::cuda
