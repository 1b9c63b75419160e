// The block program of a dense convolution with few channels, transposed or not. It has no
// backward.
//
// A block has one phase and `Outputs` output channels, whose weights it keeps in shared memory. A
// thread computes kPositions centers of one row, and reads `Inputs` channels in each access.
#pragma once

#include "convolution/channels.h"
#include "convolution/geometry.h"
#include "core/fast_divmod.h"

namespace paddle_ops::convolution {

constexpr int kMaxDirectWeightCount = 4096;  // for a block's phase and output channels

struct DirectArguments {
  AxisPlan axes[3];
  StridedTensor<3> input, output;  // the output's channels are adjacent
  Array weight, bias;
  int64_t weight_input_stride, weight_output_stride, weight_strides[3];  // in elements
  int sample_count, input_channels, output_channels;
};

template <class T, int Inputs, int Outputs>
struct Direct : DirectArguments {
  using A = Compute<T>;
  static constexpr int kThreads = 128, kBlocksPerSm = 4, kStageCount = 2, kPositions = 4;
  static constexpr int kStoreWidth = std::min<int>(Outputs, 16 / sizeof(T));
  FastDivmod channel_blocks, phases[3], counts[3];  // counts[2] is of a row's threads
  uint32_t item_count, item_block_count;

  struct alignas(16) Shared {
    A weights[kMaxDirectWeightCount + Outputs];  // [tap][input channel][output channel], and bias
  };

  Direct(const DirectArguments& arguments, int sm_count) : DirectArguments(arguments) {
    channel_blocks = ceil_div(output_channels, Outputs), item_count = sample_count;
    for (int d = 0; d < 3; ++d) {
      phases[d] = axes[d].phase_count;
      counts[d] = ceil_div(axes[d].phases[0].center_count, d == 2 ? kPositions : 1);
      item_count *= counts[d].divisor;
    }
    const int64_t max_count = 4 * sm_count * kBlocksPerSm / get_blocks_per_item();
    item_block_count = std::clamp<int64_t>(max_count, 1, ceil_div<int64_t>(item_count, kThreads));
  }

  int64_t get_block_count() const { return get_blocks_per_item() * item_block_count; }

  template <int Stage>
  LANE_FN void run_stage(Shared& shared, uint32_t index, uint32_t thread) const {
    Block block;
    block.first_channel = channel_blocks.divmod(index) * Outputs;
    UNROLLED for (int d = 2; d >= 0; --d) {
      block.phases[d] = axes[d].phases[block.phase_indices[d] = phases[d].divmod(index)];
    }
    if constexpr (Stage == 0) {
      stage_weights(shared, block, thread);
    } else {
      for (uint32_t item = index * kThreads + thread; item < item_count;
           item += item_block_count * kThreads)
        run_item(shared, block, item);
    }
  }

 private:
  struct Block {
    int first_channel, phase_indices[3];
    Phase phases[3];
  };

  int64_t get_blocks_per_item() const {
    return int64_t{channel_blocks.divisor} * phases[0].divisor * phases[1].divisor *
           phases[2].divisor;
  }

  LANE_FN void stage_weights(Shared& shared, const Block& block, int thread) const {
    const int channel = block.first_channel + thread % Outputs;
    const bool is_valid = channel < output_channels;
    int row_count = input_channels;
    UNROLLED for (const Phase& phase : block.phases) row_count *= phase.tap_count;
    for (int row = thread / Outputs; row < row_count; row += kThreads / Outputs) {
      int64_t offset = channel * weight_output_stride + row % input_channels * weight_input_stride;
      int tap = row / input_channels;
      UNROLLED for (int d = 2; d >= 0; --d) {
        const Phase& phase = block.phases[d];
        offset += (phase.first_tap + tap % phase.tap_count * axes[d].tap_step) * weight_strides[d];
        tap /= phase.tap_count;
      }
      shared.weights[row * Outputs + thread % Outputs] =
          is_valid ? load_element<A>(weight, offset) : 0;
    }
    if (thread < Outputs)
      shared.weights[kMaxDirectWeightCount + thread] =
          is_valid && bias.data ? load_element<A>(bias, channel) : 0;
  }

  LANE_FN void run_item(const Shared& shared, const Block& block, uint32_t item) const {
    int centers[3], origins[3];
    UNROLLED for (int d = 2; d >= 0; --d) {
      centers[d] = counts[d].divmod(item);
      origins[d] = block.phases[d].window_origin + axes[d].window_step * centers[d];
    }
    if (centers[0] >= block.phases[0].center_count || centers[1] >= block.phases[1].center_count)
      return;
    A sums[kPositions][Outputs];
    UNROLLED for (auto& position : sums) {
      UNROLLED for (int m = 0; m < Outputs; ++m) {
        position[m] = shared.weights[kMaxDirectWeightCount + m];
      }
    }
    const int row_size = block.phases[2].tap_count * input_channels * Outputs;
    const A* weights = shared.weights;
    for (int i = 0; i < block.phases[0].tap_count; ++i) {
      for (int j = 0; j < block.phases[1].tap_count; ++j, weights += row_size) {
        const int plane = origins[0] + i * axes[0].tap_spacing;
        const int row = origins[1] + j * axes[1].tap_spacing;
        if (!is_in_range(plane, axes[0].window_size) || !is_in_range(row, axes[1].window_size))
          continue;
        const uint32_t offset =
            item * input.sample_stride + plane * input.strides[0] + row * input.strides[1];
        add_row(offset, origins[2], block.phases[2].tap_count, weights, sums);
      }
    }
    UNROLLED for (int p = 0; p < kPositions; ++p, centers[2] += counts[2].divisor) {
      if (centers[2] >= block.phases[2].center_count) break;
      uint32_t offset = item * output.sample_stride + block.first_channel;
      UNROLLED for (int d = 0; d < 3; ++d) {
        offset += (block.phase_indices[d] + axes[d].phase_count * centers[d]) * output.strides[d];
      }
      store_position(offset, output_channels - block.first_channel, sums[p]);
    }
  }

  BLOCK_FN void add_row(uint32_t row, int column, int tap_count, const A* weights,
                        A (&sums)[kPositions][Outputs]) const {
    const int spacing = axes[2].window_step * counts[2].divisor;
    const uint32_t position_stride = spacing * input.strides[2];
    for (int k = 0; k < tap_count; ++k, column += axes[2].tap_spacing) {
      uint32_t offset = row + column * input.strides[2];
      ROLLED for (int channel = 0; channel < input_channels; channel += Inputs) {
        Channels<T, Inputs> packed[kPositions];
        UNROLLED for (int p = 0; p < kPositions; ++p) {
          packed[p].load(static_cast<const T*>(input.data), offset + p * position_stride,
                         is_in_range(column + p * spacing, axes[2].window_size));
        }
        const auto factors = *reinterpret_cast<const Factors*>(weights);
        UNROLLED for (int p = 0; p < kPositions; ++p) {
          const auto values = packed[p].widen();
          UNROLLED for (int n = 0; n < Inputs * Outputs; ++n) {
            A& sum = sums[p][n % Outputs];
            sum = add_product(sum, values.at[n / Outputs], factors.at[n]);
          }
        }
        offset += Inputs * input.channel_stride, weights += Inputs * Outputs;
      }
    }
  }

  struct alignas(16) Factors {
    A at[Inputs * Outputs];
  };

  BLOCK_FN void store_position(uint32_t offset, int channel_count, const A* sums) const {
    T* const data = static_cast<T*>(output.data);
    const bool is_aligned = output_channels % kStoreWidth == 0;
    UNROLLED for (int m = 0; m < Outputs; ++m) {
      if (m >= channel_count) break;
      if (!is_aligned)
        Channels<T, 1>::narrow(sums + m).store(data, offset + m);
      else if (m % kStoreWidth == 0)
        Channels<T, kStoreWidth>::narrow(sums + m).store(data, offset + m);
    }
  }
};

// Returns false if no instantiation has room for the weights.
template <class T>
bool run_direct(const DirectArguments& arguments, const LaunchContext& context) {
  int64_t row_count = arguments.input_channels;
  for (const AxisPlan& axis : arguments.axes) row_count *= axis.get_max_tap_count();
  const auto try_launch = [&]<int Inputs, int Outputs>(bool is_preferred) {
    const bool is_aligned = Inputs == 1 || (arguments.input_channels % Inputs == 0 &&
                                            arguments.input.can_vectorize(Inputs, sizeof(T)));
    if (!is_preferred || !is_aligned || row_count * Outputs > kMaxDirectWeightCount) return false;
    const Direct<T, Inputs, Outputs> program(arguments,
                                             backend::get_sm_count(context.device_index));
    backend::run_blocks(program, program.get_block_count(), context);
    return true;
  };
  constexpr int kWide = 16 / sizeof(T);
  const int count = arguments.output_channels;
  return try_launch.template operator()<1, 16>(count > 8) ||
         try_launch.template operator()<kWide, 2>(count <= 2) ||
         try_launch.template operator()<kWide, 4>(true) ||
         try_launch.template operator()<2, 2>(count <= 2) ||
         try_launch.template operator()<1, 4>(true);
}

}  // namespace paddle_ops::convolution
