// Distributes a depthwise convolution over blocks and threads.
//
// A block has one phase and one range of channels. A thread keeps a few channels, and loops over
// work items. An item is a tile of one column's centers in one *lattice*: a set of rows that lie a
// dilation apart, so that their windows overlap.
#pragma once

#include "convolution/geometry.h"
#include "core/fast_divmod.h"

namespace paddle_ops::convolution {

constexpr int kDepthwiseThreads = 128;
constexpr int kMaxChannelThreads = 32;
constexpr int kMaxDepthwiseKernelSize = 7;

struct DepthwisePlan {
  AxisPlan rows, columns;
  int channel_count;
  int row_count, column_count;  // of centers that a phase visits
  int lattice_step;             // of window rows, between two centers of a lattice
  int tile_size, column_lattice_count;
  uint32_t item_count, item_threads, item_block_count;
  FastDivmod channel_threads, channel_blocks, row_phases, column_phases;
  FastDivmod lattice_columns, item_columns, lattices, tiles, row_spacing;

  DepthwisePlan() = default;

  // `min_counts` makes the phases visit at least that many rows and columns. A thread holds `width`
  // channels, and the GPU runs `resident_block_count` blocks at once.
  [[gnu::noinline]] DepthwisePlan(const AxisPlan& rows, const AxisPlan& columns,
                                  std::pair<int, int> min_counts, int sample_count,
                                  int channel_count, int width, int resident_block_count)
      : rows(rows),
        columns(columns),
        channel_count(channel_count),
        row_count(std::max(rows.phases[0].center_count, min_counts.first)),
        column_count(std::max(columns.phases[0].center_count, min_counts.second)),
        row_phases(rows.phase_count),
        column_phases(columns.phase_count),
        row_spacing(rows.tap_spacing) {
    split_channels(channel_count / width, width);
    lattice_step = rows.window_step / std::gcd(rows.window_step, rows.tap_spacing);
    lattices = get_lattice_count(rows, row_count);
    column_lattice_count = get_lattice_count(columns, column_count);
    lattice_columns = ceil_div(column_count, column_lattice_count);
    item_columns = int64_t{lattice_columns.divisor} * column_lattice_count;
    const int64_t max_blocks = std::max<int64_t>(1, resident_block_count / get_blocks_per_item());
    const int64_t line_count = int64_t{sample_count} * lattices.divisor * item_columns.divisor;
    split_rows(line_count, max_blocks * item_threads);
    item_count = line_count * tiles.divisor;
    item_block_count = std::min<int64_t>(max_blocks, ceil_div(item_count, item_threads));
  }

  int64_t get_block_count() const { return get_blocks_per_item() * item_block_count; }

 private:
  int64_t get_blocks_per_item() const {
    return int64_t{channel_blocks.divisor} * rows.phase_count * columns.phase_count;
  }

  static int get_lattice_count(const AxisPlan& axis, int center_count) {
    return std::min(axis.tap_spacing / std::gcd(axis.window_step, axis.tap_spacing), center_count);
  }

  // Few channel threads leave room for adjacent columns, whose windows share the L1 cache.
  void split_channels(int vector_count, int width) {
    const bool shares_windows = columns.get_max_tap_count() > 1 && width > 2;
    const int limit = shares_windows ? kMaxChannelThreads / 2 : kMaxChannelThreads;
    int best_count = std::min(vector_count, limit), best_cost = INT32_MAX;
    for (int count = kMaxChannelThreads; count >= limit / 2; --count) {
      // A boundary inside a 32-byte sector would make two blocks write that sector.
      const bool is_aligned = count == vector_count || count * width % 16 == 0;
      const int cost = ceil_div(vector_count, count) * 1024 / (kDepthwiseThreads / count) *
                       (count > limit ? 11 : 10) * (is_aligned ? 4 : 5);
      if (count <= vector_count && cost < best_cost) best_count = count, best_cost = cost;
    }
    channel_threads = best_count, channel_blocks = ceil_div(vector_count, best_count);
    item_threads = kDepthwiseThreads / best_count;
  }

  // Minimizes the rows that the busiest thread loads.
  void split_rows(int64_t line_count, int64_t thread_count) {
    constexpr int kSetupRows = 3, kMaxItemsPerThread = 16;
    const int64_t center_count = ceil_div<int64_t>(row_count, lattices.divisor);
    int64_t best_cost = INT64_MAX;
    for (int64_t items = 1; items <= kMaxItemsPerThread; ++items) {
      const int64_t size =
          ceil_div(center_count, std::max<int64_t>(1, items * thread_count / line_count));
      const int64_t cost = ceil_div(line_count * ceil_div(center_count, size), thread_count) *
                           (lattice_step * size + rows.get_max_tap_count() + kSetupRows);
      if (cost < best_cost) best_cost = cost, tile_size = size;
    }
    tiles = ceil_div<int64_t>(center_count, tile_size);
  }
};

}  // namespace paddle_ops::convolution
