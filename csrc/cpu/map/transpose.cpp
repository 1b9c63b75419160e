#include "cpu/map/transpose.h"

#include "cpu/memory.h"
#include "cpu/threads.h"

namespace paddle_ops::cpu {
namespace {

constexpr int64_t kTileSize = 64;  // a tile fits the L1 cache

// Transposes up to N x N elements, by deinterleaving the vectors log2(N) times.
template <class V, class T>
LANE_FN void transpose_square(const T* from, int64_t from_pitch, T* to, int64_t to_pitch,
                              int height, int width) {
  constexpr int N = kLanes<V>;
  V rows[N], shuffled[N];
  static_for<N>(
      [&](auto k) INLINED { rows[k] = k < height ? load<V>(from + k * from_pitch, width) : V{}; });
  static_for<std::countr_zero(unsigned{N})>([&](auto) INLINED {
    static_for<N / 2>([&](auto k) INLINED {
      shuffled[k] = deinterleave_lanes<0>(rows[2 * k], rows[2 * k + 1]);
      shuffled[k + N / 2] = deinterleave_lanes<1>(rows[2 * k], rows[2 * k + 1]);
    });
    static_for<N>([&](auto k) INLINED { rows[k] = shuffled[k]; });
  });
  static_for<N>([&](auto k) INLINED {
    if (k < width) store(to + k * to_pitch, rows[k], height);
  });
}

// T only determines the element size: loading and storing it preserves the bits.
template <class T>
void transpose_tile(const Transposition& t, int64_t tile_index) {
  using V = Vector<Compute<T>>;
  constexpr int N = kLanes<V>;
  const OffsetCalculator& calculator = t.calculator;
  const T* from = reinterpret_cast<const T*>(t.source);
  T* to = reinterpret_cast<T*>(t.target);
  int64_t height = 0, width = 0;
  for (int d = 0; d < calculator.rank; ++d) {
    const int64_t steps = t.get_step_count(d, kTileSize),
                  at = tile_index % steps * t.get_step_size(d, kTileSize);
    tile_index /= steps;
    if (d == 0) height = std::min(kTileSize, calculator.size[d] - at);
    if (d == t.inner) width = std::min(kTileSize, calculator.size[d] - at);
    from += at * calculator.stride[d], to += at * t.get_target_stride(d);
  }
  const int64_t from_pitch = calculator.stride[0], to_pitch = t.get_target_stride(t.inner);
  for_each_vector<V>(width, [&](int64_t column, int columns) INLINED {
    for (int64_t row = 0; row < height; row += N) {
      const auto square = [&](int rows) INLINED {
        transpose_square<V>(from + row * from_pitch + column, from_pitch,
                            to + column * to_pitch + row, to_pitch, rows, columns);
      };
      row + N <= height ? square(N) : square(height % N);
    }
  });
}

}  // namespace

void transpose(const Transposition& t) {
  const auto copy = t.element_bytes == 2   ? transpose_tile<BFloat16>
                    : t.element_bytes == 4 ? transpose_tile<float>
                                           : transpose_tile<double>;
  const int64_t tiles = t.get_tile_count(kTileSize);
  parallel_for(tiles, t.get_target_stride(t.calculator.rank) / tiles,
               [&](int64_t begin, int64_t end) {
                 for (int64_t tile_index = begin; tile_index < end; ++tile_index)
                   copy(t, tile_index);
               });
}

}  // namespace paddle_ops::cpu
