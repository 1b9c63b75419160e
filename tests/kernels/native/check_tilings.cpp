// Simulates every tile and thread of many tilings without a GPU. Each element must be visited once,
// with the correct broadcast value, and each partial state must be written once, from the elements
// of its value.
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <string>

#include "cpu/map/tiling.h"
#include "cuda/map/thread_map.h"
#include "cuda/multi_tensor/batch.h"

using namespace paddle_ops;

namespace {

std::string case_name;

void check(bool condition, const char* message) {
  if (condition) return;
  std::printf("%s: %s\n", case_name.c_str(), message);
  std::exit(1);
}

int64_t get_value_index(const Pattern& p, int64_t element) {
  return element / p.get_matrix_size() % p.groups * p.segments + element / p.inner % p.segments;
}

class VisitCounter {
 public:
  VisitCounter(int64_t size, const char* message) : counts_(size), message_(message) {}
  ~VisitCounter() { check(std::ranges::count(counts_, 1) == std::ssize(counts_), message_); }

  void add(int64_t index) {
    check(index >= 0 && index < std::ssize(counts_) && counts_[index]++ == 0, message_);
  }

 private:
  std::vector<uint8_t> counts_;
  const char* message_;
};

constexpr const char* kElementError = "an element is not visited exactly once";
constexpr const char* kPartialError = "a partial state is not written exactly once";

// Returns the value index that each lane has reduced, or -1.
template <int N>
std::array<int64_t, N> simulate_thread(const Pattern& p, const cuda::Tiling& t,
                                       const cuda::ThreadMap<N>& thread_map, bool has_full_packs,
                                       VisitCounter& elements) {
  std::array<int64_t, N> values;
  values.fill(-1);
  const auto visit = [&](cuda::PackIndex pack) {
    check(thread_map.has_elements(t), "has_elements() is false for a thread that visits a pack");
    const cuda::PackIndex broadcast = thread_map.get_broadcast_pack(t);
    for (int j = 0; j < N; ++j) {
      if (!has_bit(pack.valid, j)) continue;
      elements.add(pack.first + j * pack.step);
      values[j] = get_value_index(p, pack.first + j * pack.step);
      check(has_bit(broadcast.valid, j) &&
                get_value_index(p, broadcast.first + j * broadcast.step) == values[j],
            "a lane's broadcast value index differs from its element's");
    }
  };
  uint32_t row = thread_map.get_first_full_row(t);
  for (; has_full_packs && row < thread_map.get_full_rows_end(t); row += t.row_step) {
    check(thread_map.get_index(t, row) % N == 0,
          "a full pack's index is not a multiple of the lane count");
    visit({thread_map.get_index(t, row), 1, (1 << N) - 1});
  }
  thread_map.for_each_edge_pack(t, row, visit);
  return values;
}

template <int N>
cuda::Strategy check_cuda(const Pattern& p, const cuda::KernelConfig& kernel, int state_width,
                          int sm_count, bool has_full_packs) {
  const cuda::Tiling t(p, kernel, state_width, sm_count);
  check(t.threads <= cuda::kThreads && t.threads % cuda::kWarpSize == 0,
        "threads exceeds kThreads or is not a multiple of kWarpSize");
  check(t.value_count == p.get_value_count(),
        "the tiling's value_count differs from the pattern's");
  VisitCounter elements(p.numel(), kElementError),
      partials(int64_t{t.partial_count} * t.value_count, kPartialError);
  const bool uses_thread_groups = t.strategy == cuda::Strategy::kShortSegments;
  for (uint32_t block = 0; block < t.blocks; ++block) {
    std::vector<int64_t> column_values(t.tile_columns.divisor, -1);
    if (!uses_thread_groups) {
      const cuda::TileSegments segments(t, cuda::ThreadMap<N>(t, block, 0).tile);
      for (uint32_t k = 0; k < segments.count; ++k) {
        const cuda::TileSegment segment = segments.at(t, k);
        std::fill(&column_values[segment.begin], column_values.data() + segment.end, segment.value);
        for (uint32_t partial_index = 0; partial_index <= segment.clears_next_partial;
             ++partial_index)
          partials.add(int64_t{segment.partial_index + partial_index} * t.value_count +
                       segment.value);
      }
    }
    for (uint32_t thread = 0; thread < t.threads; ++thread) {
      const cuda::ThreadMap<N> thread_map(t, block, thread);
      const auto values = simulate_thread(
          p, t, thread_map, has_full_packs && t.strategy != cuda::Strategy::kStriped, elements);
      if (uses_thread_groups && thread_map.tile_column == 0 && thread_map.tile_row == 0)
        partials.add(thread_map.tile.matrix);
      for (int j = 0; j < N; ++j) {
        if (values[j] < 0) continue;
        check(values[j] == (uses_thread_groups
                                ? thread_map.tile.matrix % t.value_count
                                : column_values[thread_map.tile_column + j * thread_map.step]),
              "a lane's state is reduced into the wrong value index");
      }
    }
  }
  return t.strategy;
}

cpu::Strategy check_cpu(const Pattern& p, DType io_dtype, int state_width, int broadcast,
                        int threads) {
  const cpu::Tiling t(p, io_dtype, state_width, broadcast, threads);
  VisitCounter elements(p.numel(), kElementError),
      partials(t.get_partial_count() * t.get_value_count(), kPartialError);
  for (int64_t tile_index = 0; tile_index < t.get_tile_count(); ++tile_index) {
    const cpu::Tile tile(t, tile_index);
    for (int64_t segment = 0; segment < tile.segments; ++segment) {
      partials.add(tile.partial_index * t.get_value_count() + tile.first_value + segment);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const int64_t first = tile.first + row * t.get_column_count() + segment * t.inner;
        check(get_value_index(p, first) == tile.first_value + segment,
              "a segment's value index differs from its elements'");
        for (int64_t k = 0; k < tile.segment_length; ++k) elements.add(first + k);
      }
    }
  }
  return t.strategy;
}

// The arrays are adjacent, so the blocks of all launches must cover one contiguous address range.
void check_multi_tensor(std::mt19937& rng) {
  constexpr uint32_t kTile = 1 << 20;
  const auto address = [](int64_t bytes) { return reinterpret_cast<char*>(bytes); };
  std::vector<TensorPair> pairs(1 + rng() % 400);
  int64_t total = 0, visited_count = 0;
  for (TensorPair& pair : pairs) {
    const int64_t count = rng() % 4 ? 1 + rng() % (3 * kTile) : (1 + rng() % 3) * kTile;
    pair = {address(64 + 4 * total), address(64 + 2 * total), rng() % 200 ? count : count << 11,
            DType::F32, DType::BF16};
    total += pair.count;
  }
  cuda::TensorBatch batch;
  cuda::for_each_batch(pairs, kTile, batch, [&] {
    for (uint32_t block = 0; block < batch.blocks; ++block) {
      const cuda::TensorTile tile = batch.get_tile(block, kTile);
      const int64_t start = visited_count - tile.first;
      check(tile.x == address(64 + 4 * start) && tile.y == address(64 + 2 * start), kElementError);
      check(tile.count > 0 && tile.count <= kTile, kElementError);
      visited_count += tile.count;
    }
  });
  check(visited_count == total, kElementError);
}

// Generates a pattern from random reduced and non-reduced axes.
Pattern generate_pattern(std::mt19937& rng) {
  constexpr int64_t kSizes[] = {2,  3,   4,   7,   8,    16,   31,   45,   49,
                                64, 196, 200, 515, 1024, 4099, 8192, 40001};
  Layout layout;
  int64_t remaining_size = rng() % 4 ? 40'000 : 600'000;
  for (int axes = rng() % 6; axes > 0; --axes) {
    const int64_t size = rng() % 3 ? kSizes[rng() % std::size(kSizes)] : 2 + rng() % 300;
    if (size > remaining_size) continue;
    remaining_size /= size;
    layout.axes.push_back({size, rng() % 2 == 0, {}});
  }
  if (rng() % 2 || !Pattern(layout).is_representable) fit_to_pattern(layout);
  return Pattern(layout);
}

}  // namespace

int main(int, char** arguments) {
  std::map<std::string, int> plans;
  for (int seed = 0; seed < std::atoi(arguments[1]); ++seed) {
    std::mt19937 rng(seed);
    const Pattern p = generate_pattern(rng);
    case_name = "seed " + std::to_string(seed);
    const int state_width = rng() % 5, broadcast = rng() % 8;
    const Roles roles{broadcast + 1 + static_cast<int>(rng() % 3), 1 + static_cast<int>(rng() % 2),
                      (1u << broadcast) - 1};
    const cuda::KernelConfig kernel =
        cuda::make_kernel_config(roles, state_width, rng() % 2, 2 << rng() % 3);
    const auto check_lanes = kernel.lanes == 8   ? check_cuda<8>
                             : kernel.lanes == 4 ? check_cuda<4>
                                                 : check_cuda<2>;
    const int sm_count = std::array{1, 2, 20, 132}[rng() % 4];
    const auto cuda_strategy = check_lanes(p, kernel, state_width, sm_count, rng() % 4);
    const auto cpu_strategy =
        check_cpu(p, rng() % 2 ? DType::F32 : DType::BF16, state_width, broadcast, 1 + rng() % 20);
    check_multi_tensor(rng);
    ++plans["cuda " + std::to_string(static_cast<int>(cuda_strategy))];
    ++plans["cpu " + std::to_string(static_cast<int>(cpu_strategy))];
  }
  for (const auto& [strategy, count] : plans) std::printf("%s: %d\n", strategy.c_str(), count);
}
