// The block program of pools and upsampling, and of their gradients. Each element of the result
// gathers a box of the source, which a table gives for each axis. So none needs an atomic sum.
#pragma once

#include "convolution/channels.h"
#include "convolution/geometry.h"
#include "core/fast_divmod.h"

namespace paddle_ops::resampling {

using convolution::Channels;
using convolution::StridedTensor;

// The result's index i has the row {first source index, tap count, a weight for each tap}.
struct AxisTable {
  const void* rows = nullptr;  // in the compute type; null for an absent axis
  int row_length = 3, source_size = 1;
};

enum class Mode {
  kWeightedSum,
  kMax,         // also writes each maximum's position code, unless `codes` is null
  kMaxGradient  // sums the source where `codes` has the code of the result's position
};

struct ResampleArguments {
  StridedTensor<3> source, result, codes;
  AxisTable tables[3];
  int sample_count, channel_count, result_sizes[3];
  bool is_channels_last;  // the order of the threads, and of the result
};

// A thread takes Width lanes of one position: adjacent channels in one access if IsVector, or else
// channels or samples that lie a stride apart.
template <class Source, class Result, Mode Kind, bool IsVector>
struct Resample : ResampleArguments {
  using A = Compute<Source>;
  static constexpr int kWidth = IsVector && sizeof(Source) == 2 && sizeof(Result) == 2 ? 8 : 4;
  static constexpr int kThreads = 256, kBlocksPerSm = 4, kStageCount = 1, kBatchSize = 4;
  struct Shared {};

  FastDivmod inner_channels, outer_channels, positions[3];
  uint32_t item_count;

  explicit Resample(const ResampleArguments& arguments) : ResampleArguments(arguments) {
    const int64_t channels = ceil_div(int64_t{channel_count}, int64_t{get_channel_step()});
    inner_channels = is_channels_last ? channels : 1;
    outer_channels = is_channels_last ? 1 : channels;
    item_count = channels * ceil_div(int64_t{sample_count}, int64_t{kWidth / get_channel_step()});
    for (int d = 0; d < 3; ++d) positions[d] = result_sizes[d], item_count *= result_sizes[d];
  }

  template <int>
  BLOCK_FN void run_stage(Shared&, uint32_t block, uint32_t thread) const {
    uint32_t item = block * kThreads + thread;
    if (item >= item_count) return;
    Position at;
    at.channel = inner_channels.divmod(item);
    UNROLLED for (int d = 2; d >= 0; --d) at.indices[d] = positions[d].divmod(item);
    at.channel = (at.channel + outer_channels.divmod(item)) * get_channel_step();
    at.sample = item * (kWidth / get_channel_step());
    at.lane_count = IsVector           ? kWidth
                    : is_channels_last ? sample_count - at.sample
                                       : channel_count - at.channel;
    const Taps planes(tables[0], at.indices[0]), rows(tables[1], at.indices[1]),
        columns(tables[2], at.indices[2]);

    Values<A, kWidth> totals;
    Values<uint32_t, kWidth> best_codes;
    UNROLLED for (int k = 0; k < kWidth; ++k) {
      totals.at[k] = Kind == Mode::kMax ? -std::numeric_limits<A>::infinity() : A(0);
      best_codes.at[k] = get_code(planes.first, rows.first, columns.first);
    }
    const uint32_t own_code = get_code(at.indices[0], at.indices[1], at.indices[2]);
    ROLLED for (int z = planes.first; z < planes.end; ++z) {
      ROLLED for (int y = rows.first; y < rows.end; ++y) {
        const A row_weight = planes.get_weight(z) * rows.get_weight(y);
        ROLLED for (int x = columns.first; x < columns.end; x += kBatchSize) {
          Lanes<Source> batch[kBatchSize];
          Lanes<uint8_t> batch_codes[kBatchSize];
          UNROLLED for (int n = 0; n < kBatchSize; ++n) {
            if (x + n >= columns.end) break;
            batch[n] = load<Source>(source, at, z, y, x + n);
            if (Kind == Mode::kMaxGradient) batch_codes[n] = load<uint8_t>(codes, at, z, y, x + n);
          }
          UNROLLED for (int n = 0; n < kBatchSize; ++n) {
            if (x + n >= columns.end) break;
            const auto values = reinterpret_lanes<Source>(batch[n]).widen();
            const A weight = row_weight * columns.get_weight(x + n);
            UNROLLED for (int k = 0; k < kWidth; ++k) {
              const A value = values.at[k];
              A& total = totals.at[k];
              if (Kind == Mode::kWeightedSum) {
                total = convolution::add_product(total, value, weight);
              } else if (Kind == Mode::kMaxGradient) {
                if (batch_codes[n].at[k] == own_code) total += value;
              } else if (value > total || value != value) {  // PyTorch's choice among ties and NaNs
                total = value, best_codes.at[k] = get_code(z, y, x + n);
              }
            }
          }
        }
      }
    }
    store(result, at,
          __builtin_bit_cast(Lanes<Result>, Channels<Result, kWidth>::narrow(totals.at)));
    if (Kind != Mode::kMax || !codes.data) return;
    Lanes<uint8_t> packed;
    UNROLLED for (int k = 0; k < kWidth; ++k) packed.at[k] = best_codes.at[k];
    store(codes, at, packed);
  }

 private:
  struct Position {
    int sample, channel, lane_count, indices[3];
  };

  template <class T>
  struct alignas(sizeof(T) * kWidth) Lanes {
    T at[kWidth];
  };

  // The source indices in [first, end). They are clamped, so no table can cause an invalid access.
  struct Taps {
    int first = 0, end = 1;
    const A* weights = nullptr;

    LANE_FN Taps(const AxisTable& table, int index) {
      if (!table.rows) return;
      const A* row = static_cast<const A*>(table.rows) + index * table.row_length;
      const auto clamp = [](A value, int limit) INLINED {
        return static_cast<int>(std::fmin(std::fmax(value, A(0)), A(limit)));
      };
      first = clamp(row[0], table.source_size), weights = row + 2;
      end = std::min(first + clamp(row[1], table.row_length - 2), table.source_size);
    }

    LANE_FN A get_weight(int index) const {
      return Kind == Mode::kWeightedSum && weights ? weights[index - first] : A(1);
    }
  };

  constexpr int get_channel_step() const { return IsVector || !is_channels_last ? kWidth : 1; }

  // Is unique within a box of up to 4 x 8 x 8.
  static LANE_FN uint32_t get_code(int z, int y, int x) {
    return (z & 3) << 6 | (y & 7) << 3 | (x & 7);
  }

  template <class T>
  static LANE_FN Channels<T, kWidth> reinterpret_lanes(const Lanes<T>& lanes) {
    return __builtin_bit_cast(Channels<T, kWidth>, lanes);
  }

  static LANE_FN uint32_t get_offset(const StridedTensor<3>& tensor, const Position& at, int z,
                                     int y, int x) {
    return at.sample * tensor.sample_stride + at.channel * tensor.channel_stride +
           z * tensor.strides[0] + y * tensor.strides[1] + x * tensor.strides[2];
  }

  LANE_FN uint32_t get_lane_stride(const StridedTensor<3>& tensor) const {
    return is_channels_last ? tensor.sample_stride : tensor.channel_stride;
  }

  template <class T>
  LANE_FN Lanes<T> load(const StridedTensor<3>& tensor, const Position& at, int z, int y,
                        int x) const {
    const T* const data = static_cast<const T*>(tensor.data);
    const uint32_t offset = get_offset(tensor, at, z, y, x);
    if (IsVector) return *reinterpret_cast<const Lanes<T>*>(data + offset);
    Lanes<T> lanes{};
    UNROLLED for (int k = 0; k < kWidth; ++k) {
      if (k < at.lane_count) lanes.at[k] = data[offset + k * get_lane_stride(tensor)];
    }
    return lanes;
  }

  template <class T>
  LANE_FN void store(const StridedTensor<3>& tensor, const Position& at,
                     const Lanes<T>& lanes) const {
    T* const data = static_cast<T*>(tensor.data);
    const uint32_t offset = get_offset(tensor, at, at.indices[0], at.indices[1], at.indices[2]);
    if (IsVector) return void(*reinterpret_cast<Lanes<T>*>(data + offset) = lanes);
    UNROLLED for (int k = 0; k < kWidth; ++k) {
      if (k < at.lane_count) data[offset + k * get_lane_stride(tensor)] = lanes.at[k];
    }
  }
};

}  // namespace paddle_ops::resampling
