// Maps a Tiling's threads to packs of N elements, and its tiles to partial states. It is
// host-compatible C++, so that tests can simulate every thread without a GPU.
#pragma once

#include "cuda/map/tiling.h"
#include "cuda/pack_index.h"

namespace paddle_ops::cuda {

struct TileIndex {
  uint32_t matrix, y, x;
};

// A thread first processes the *full* packs of its rows, then the *edge* packs, which are clipped
// at a matrix's bounds.
template <int N>
struct ThreadMap {
  TileIndex tile;
  uint32_t tile_row, tile_column;  // of its first lane
  uint32_t column;                 // of its first lane, in the matrix
  uint32_t step;                   // between lanes
  uint32_t begin, end, origin;     // flat indices of the matrix, and of its first row
  uint32_t first_row, last_row;    // equal for an idle thread

  LANE_FN ThreadMap(const Tiling& t, uint32_t block, uint32_t thread)
      : tile{block}, tile_row(thread) {
    const bool is_striped = t.strategy == Strategy::kStriped;
    tile.x = t.tile_count_x.divmod(tile.matrix);
    tile.y = t.tile_count_y.divmod(tile.matrix);
    step = is_striped ? t.thread_count_x.divisor : 1;
    tile_column = t.thread_count_x.divmod(tile_row) * (is_striped ? 1 : N);
    if (t.strategy == Strategy::kShortSegments) {  // groups past the last matrix are idle
      tile.matrix = tile.matrix * t.thread_count_x.quotient(kThreads) + tile_row;
      tile_row = tile.matrix >= t.partial_count * t.value_count;
    }
    column = tile.x * t.tile_columns.divisor + tile_column;
    begin = tile.matrix * t.matrix_size, end = begin + t.matrix_size;
    origin = t.has_matrix_per_segment() ? begin & ~(N - 1) : begin;
    last_row =
        t.row_step > t.thread_count_y ? t.rows : std::min(t.rows, (tile.y + 1) * t.tile_rows);
    const bool is_idle = tile_row >= t.thread_count_y || column >= t.columns;
    first_row = is_idle ? last_row : tile.y * t.tile_rows + tile_row;
  }

  LANE_FN uint32_t get_index(const Tiling& t, uint32_t row) const {
    return origin + row * t.columns + column;
  }

  LANE_FN bool has_elements(const Tiling& t) const {
    return first_row < last_row && begin + (t.has_matrix_per_segment() ? 0 : column) < end;
  }

  // Only a matrix's first row and last two rows can have clipped packs.
  LANE_FN uint32_t get_first_full_row(const Tiling& t) const {
    return first_row + (is_first_pack_clipped(t) ? t.row_step : 0);
  }

  LANE_FN uint32_t get_full_rows_end(const Tiling& t) const {
    const uint32_t clipped_rows =
        (get_index(t, t.rows - 1) + N > end) + (t.rows > 1 && get_index(t, t.rows - 2) + N > end);
    return column + N <= t.columns ? std::min(last_row, t.rows - clipped_rows) : 0;
  }

  // Calls body(PackIndex) for the packs that remain after the full packs before `row`.
  template <class Body>
  LANE_FN void for_each_edge_pack(const Tiling& t, uint32_t row, Body body) const {
#pragma unroll 1
    for (uint32_t edge_row = is_first_pack_clipped(t) ? first_row : row; edge_row < last_row;
         edge_row = std::max(edge_row + t.row_step, row)) {
      const PackIndex pack = get_clipped_pack(t, edge_row);
      if (pack.valid) body(pack);
    }
  }

  // Returns a pack whose broadcast values apply to all of the thread's rows.
  LANE_FN PackIndex get_broadcast_pack(const Tiling& t) const {
    return t.has_matrix_per_segment() ? PackIndex{begin, 0, (1 << N) - 1} : get_clipped_pack(t, 0);
  }

 private:
  LANE_FN bool is_first_pack_clipped(const Tiling& t) const {
    return first_row < last_row && get_index(t, first_row) < begin;
  }

  LANE_FN PackIndex get_clipped_pack(const Tiling& t, uint32_t row) const {
    return clip<N>(get_index(t, row), step, begin, std::min(end, origin + (row + 1) * t.columns));
  }
};

// The intersection of a tile and a segment.
struct TileSegment {
  uint32_t begin, end;  // columns of the tile
  uint32_t value, partial_index;
  bool clears_next_partial;  // the segment spans tiles_per_segment - 1 tiles
};

struct TileSegments {
  TileIndex tile;
  uint32_t begin, end, first, count;  // the tile's columns, and its segments in a merged row

  LANE_FN TileSegments(const Tiling& t, TileIndex tile)
      : tile(tile),
        begin(tile.x * t.tile_columns.divisor),
        end(std::min(begin + t.tile_columns.divisor, t.columns)),
        first(t.inner.quotient(begin)),
        count(t.inner.quotient(end - 1) + 1 - first) {}

  // Columns past the tile's end map to its last segment.
  LANE_FN uint32_t find_segment(const Tiling& t, uint32_t column) const {
    return std::min(t.inner.quotient(column) - first, count - 1);
  }

  LANE_FN TileSegment at(const Tiling& t, uint32_t k) const {
    uint32_t merged_row = first + k, repeat = tile.matrix;
    const uint32_t from = merged_row * t.inner.divisor, to = from + t.inner.divisor;
    const uint32_t segment = t.segments.divmod(merged_row), group = t.groups.divmod(repeat);
    const uint32_t preceding_tile_count = tile.x - t.tile_columns.quotient(from);
    const uint32_t strip =
        (repeat * t.tile_count_y.divisor + tile.y) * t.rows_per_merged_row + merged_row;
    return {std::max(from, begin) - begin, std::min(to, end) - begin,
            group * t.segments.divisor + segment,
            strip * t.tiles_per_segment + preceding_tile_count,
            to <= end && preceding_tile_count + 1 < t.tiles_per_segment};
  }
};

}  // namespace paddle_ops::cuda
