// Partitions rows among blocks, and each row among a thread group of 1 to 32 threads.
#pragma once

#include <bit>
#include <numeric>

#include "core/pattern.h"

namespace paddle_ops::cuda {

// Tuned on an H100.
constexpr uint32_t kRowThreads = 128;
constexpr uint32_t kRowTileBytes = 12 << 10;
#if __CUDA_ARCH__ == 750  // at most 1024 threads per SM
constexpr int kRowBlocksPerSm = 8;
#else
constexpr int kRowBlocksPerSm = 10;
#endif

struct RowTiling {
  int64_t rows;
  uint32_t length, block_rows;
  uint32_t vector_size;  // elements per shared-memory access; divides `length`
  uint32_t log2_group_size;
  uint32_t blocks, tile_bytes;
  uint32_t tie_mask_words;  // 16-bit words per thread, with a bit for each of its elements

  // Reserves `extra` elements of shared memory per row.
  RowTiling(const Layout& layout, uint32_t element_bytes, uint32_t extra) {
    const Pattern pattern(layout);
    const uint32_t lanes = 16 / element_bytes;
    rows = pattern.segments, length = pattern.inner;
    vector_size = std::gcd(length, lanes);
    const uint32_t row_bytes = (length + extra) * element_bytes,
                   vector_count = length / vector_size;
    // A power of two of rows keeps tiles aligned and every thread group busy.
    block_rows = std::max(lanes, std::bit_floor(kRowTileBytes / row_bytes));
    while (block_rows > lanes && block_rows * row_bytes > 4096 && rows < 512 * int64_t{block_rows})
      block_rows /= 2;
    // Rows that are an even number of vectors apart have bank conflicts, unless a group spans the
    // banks.
    const uint32_t min_group_size = std::min(vector_count & -vector_count, 8u) / 2;
    const uint32_t group_size = std::clamp(std::max(min_group_size, kRowThreads / block_rows), 1u,
                                           std::min(32u, std::bit_ceil(vector_count)));
    log2_group_size = std::countr_zero(group_size);
    blocks = ceil_div<int64_t>(rows, block_rows);
    tile_bytes = block_rows * length * element_bytes;
    tie_mask_words = ceil_div(ceil_div(vector_count, group_size) * vector_size, 16u);  // at most 4
  }

  LANE_FN int64_t get_first_row() const { return int64_t{blockIdx.x} * block_rows; }
  LANE_FN uint32_t get_row_count() const {
    return min(int64_t{block_rows}, rows - get_first_row());
  }
};

}  // namespace paddle_ops::cuda
