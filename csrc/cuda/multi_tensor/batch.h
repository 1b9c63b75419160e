// The tensors that one launch updates, and the tile of each block. It is host-compatible C++, so
// that tests can simulate every block without a GPU.
#pragma once

#include <bit>

#include "core/multi_tensor.h"

namespace paddle_ops::cuda {

struct TensorTile {
  char* x;
  const char* y;
  uint32_t first, count;  // elements
};

struct TensorBatch {
  // A kernel's arguments take at most 4 KiB with the drivers of CUDA 12.0.
  static constexpr uint32_t kMaxPairCount = 168;
  // A longer tensor is split into several entries, so that indices and the grid fit 31 bits.
  static constexpr int64_t kMaxEntryElements = 1 << 30;

  char* x[kMaxPairCount];
  const char* y[kMaxPairCount];
  uint32_t count[kMaxPairCount], first_block[kMaxPairCount];
  uint32_t pairs = 0, blocks = 0;

  LANE_FN TensorTile get_tile(uint32_t block, uint32_t tile_elements) const {
    uint32_t k = 0;
    for (uint32_t step = std::bit_floor(kMaxPairCount); step > 0; step /= 2) {
      if (k + step < pairs && first_block[k + step] <= block) k += step;
    }
    const uint32_t first = (block - first_block[k]) * tile_elements;
    return {x[k], y[k], first, std::min(tile_elements, count[k] - first)};
  }
};

// Calls launch() whenever `batch` is full, and once for the remaining pairs.
template <class Launch>
void for_each_batch(std::span<const TensorPair> pairs, uint32_t tile_elements, TensorBatch& batch,
                    Launch launch) {
  for (const TensorPair& pair : pairs) {
    for (int64_t done = 0; done < pair.count; done += TensorBatch::kMaxEntryElements) {
      if (batch.pairs == TensorBatch::kMaxPairCount) launch(), batch.pairs = batch.blocks = 0;
      const uint32_t k = batch.pairs++;
      batch.x[k] = pair.x + done * get_element_size(pair.x_dtype);
      batch.y[k] = pair.y + done * get_element_size(pair.y_dtype);
      batch.count[k] = std::min(pair.count - done, int64_t{TensorBatch::kMaxEntryElements});
      batch.first_block[k] = batch.blocks;
      batch.blocks += ceil_div(batch.count[k], tile_elements);
    }
  }
  if (batch.pairs) launch();
}

}  // namespace paddle_ops::cuda
