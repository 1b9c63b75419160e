#include "core/fast_divmod.h"
#include "cuda/map/transpose.cuh"
#include "cuda/map/tuning.h"
#include "cuda/runtime.cuh"

namespace paddle_ops::cuda {
namespace {

constexpr int kTileSize = 64, kRowsPerStep = kThreads / kTileSize;

// A tile spans the innermost axes of the target and the source. blockIdx.x is decomposed into an
// index along each axis, in tiles on those two axes and in elements on the others.
struct Tiles {
  const void* source;
  void* target;
  int rank, source_inner;
  FastDivmod steps[kMaxRank];
  uint32_t size[kMaxRank], source_stride[kMaxRank], target_stride[kMaxRank];
};

template <class Word>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Tiles t) {
  // The padding avoids bank conflicts.
  __shared__ Word tile[kTileSize][kTileSize + (sizeof(Word) == 2 ? 2 : 1)];
  const Word* source = static_cast<const Word*>(t.source);
  Word* target = static_cast<Word*>(t.target);
  uint32_t rest = blockIdx.x, height = 0, width = 0;
#pragma unroll 1
  for (int d = 0; d < t.rank; ++d) {
    const uint32_t at = t.steps[d].divmod(rest) * (d == 0 || d == t.source_inner ? kTileSize : 1);
    if (d == 0) height = t.size[d] - at;
    if (d == t.source_inner) width = t.size[d] - at;
    source += at * t.source_stride[d], target += at * t.target_stride[d];
  }
  const uint32_t lane = threadIdx.x % kTileSize, first = threadIdx.x / kTileSize;
  Word words[kTileSize / kRowsPerStep];
#pragma unroll
  for (int k = 0; k < kTileSize / kRowsPerStep; ++k) {
    const uint32_t row = first + k * kRowsPerStep;
    words[k] = row < height && lane < width ? source[row * t.source_stride[0] + lane] : 0;
  }
#pragma unroll
  for (int k = 0; k < kTileSize / kRowsPerStep; ++k)
    tile[first + k * kRowsPerStep][lane] = words[k];
  __syncthreads();
  const uint32_t pitch = t.target_stride[t.source_inner];
#pragma unroll
  for (int k = 0; k < kTileSize / kRowsPerStep; ++k) {
    const uint32_t column = first + k * kRowsPerStep;
    if (column < width && lane < height) target[column * pitch + lane] = tile[lane][column];
  }
}

}  // namespace

void transpose(const Transposition& transposition, const LaunchContext& context) {
  const OffsetCalculator& calculator = transposition.calculator;
  Tiles t{transposition.source, transposition.target, calculator.rank, transposition.inner};
  for (int d = 0; d < calculator.rank; ++d) {
    t.steps[d] = transposition.get_step_count(d, kTileSize);
    t.size[d] = calculator.size[d];
    t.source_stride[d] = calculator.stride[d];
    t.target_stride[d] = transposition.get_target_stride(d);
  }
  const int bytes = transposition.element_bytes;
  launch(bytes == 2   ? transpose_kernel<uint16_t>
         : bytes == 4 ? transpose_kernel<uint32_t>
                      : transpose_kernel<uint64_t>,
         transposition.get_tile_count(kTileSize), kThreads, 0, context, t);
}

}  // namespace paddle_ops::cuda
