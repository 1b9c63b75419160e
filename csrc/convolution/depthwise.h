// The block program of a depthwise convolution, for forward and for all gradients in one pass.
//
// A thread keeps its weights in registers, and goes down the window rows of a work item. Each row
// is loaded once, and added to the running sums of all the centers whose windows hold it. Backward
// is the adjoint, and also multiplies each row of grad_output by those centers' inputs.
#pragma once

#include "convolution/channels.h"
#include "convolution/depthwise_plan.h"
#include "convolution/norm.h"

namespace paddle_ops::convolution {

// A [channel][row tap][column tap] array with strides in elements.
struct DepthwiseWeights {
  Array values;  // with the stride of a channel
  int64_t row_stride, column_stride;

  LANE_FN int64_t get_tap_offset(int row, int column) const {
    return row * row_stride + column * column_stride;
  }
};

enum class DepthwiseMode { kForward, kForwardWithNorms, kBackward };

struct DepthwiseArguments {
  DepthwisePlan plan;
  StridedTensor<2> window;  // x, or in backward grad_output
  StridedTensor<2> result;  // the output, or grad_x, which may be null
  StridedTensor<2> input;   // in backward x, or null if the weight needs no gradient
  DepthwiseWeights weight;
  DepthwiseWeights dense;  // contiguous strides; in forward, the optional copy of the weight
  Array bias;
  FusedNorm norms[2];  // for kForwardWithNorms: of the input, and of the output
  bool has_input_norm, sums_bias;
  void* partials;  // in backward: [item block][each tap, and then the bias][channel], or null
};

// It has registers for Rows x Columns taps, and serves each smaller kernel too. `Depth` window rows
// are in flight.
template <class T, DepthwiseMode Mode, int Rows, int Columns, int Width, int Depth, int BlocksPerSm>
struct Depthwise : DepthwiseArguments {
  using A = Compute<T>;
  using Packed = Channels<T, Width>;
  using Lanes = Values<A, Width>;
  static constexpr int kThreads = kDepthwiseThreads, kBlocksPerSm = BlocksPerSm, kWidth = Width;
  static constexpr bool kIsBackward = Mode == DepthwiseMode::kBackward;
  static constexpr bool kHasNorms = Mode == DepthwiseMode::kForwardWithNorms;
  static constexpr int kStageCount = kIsBackward ? 3 : 2;
  static constexpr int kBiasSlot = Rows * Columns, kSlotCount = kBiasSlot + 1;
  static constexpr int kStagedCount = kSlotCount + kHasNorms * 2 * FusedNorm::kVectorCount;
  static constexpr int kStagedStride = kMaxChannelThreads * Width + 4;  // against bank conflicts

  struct alignas(16) Shared {
    A weights[kStagedCount * kStagedStride];
    A sums[kIsBackward ? kSlotCount : 1][kIsBackward ? kThreads * Width : 1];
  };

  template <int Stage>
  LANE_FN void run_stage(Shared& shared, uint32_t block_index, uint32_t thread) const {
    const Block block = locate_block(block_index);
    if constexpr (Stage == 0) stage_weights(shared, block, thread);
    if constexpr (Stage == 1) run_thread(shared, block, thread);
    if constexpr (Stage == 2) write_partials(shared, block, thread);
  }

 private:
  struct Block {
    int first_channel, channel_count, row_phase, column_phase;
    uint32_t item_block;
    Phase row, column;
  };

  struct Registers {
    Lanes weights[kSlotCount], sums[kSlotCount];
    ChannelNorm<A> norms[2][kHasNorms ? Width : 1];
  };

  LANE_FN Block locate_block(uint32_t index) const {
    const int span = plan.channel_threads.divisor * Width;
    const int first = plan.channel_blocks.divmod(index) * span, rest = plan.channel_count - first;
    const int column = kIsBackward ? plan.column_phases.divmod(index) : 0;
    const int row = kIsBackward ? plan.row_phases.divmod(index) : 0;
    return {first,
            std::min(rest, span),
            row,
            column,
            index,
            plan.rows.phases[row],
            plan.columns.phases[column]};
  }

  // The indices in the kernel of a slot's tap. Not every slot has one in this block's phase.
  struct Tap {
    bool exists;
    int row, column;
  };

  LANE_FN Tap locate_tap(const Block& block, int slot) const {
    const int row = slot / Columns, column = slot % Columns;
    return {row < block.row.tap_count && column < block.column.tap_count,
            block.row.first_tap + plan.rows.tap_step * row,
            block.column.first_tap + plan.columns.tap_step * column};
  }

  // A thread keeps one slot, and has a batch of its channels in flight.
  LANE_FN void stage_weights(Shared& shared, const Block& block, int thread) const {
    constexpr int kStep = kThreads / kStagedCount, kBatchSize = kHasNorms ? 16 : 8;
    const int slot = thread % kStagedCount;
    if (thread >= kStep * kStagedCount) return;
    const Tap tap = locate_tap(block, slot);
    Array source = tap.exists ? weight.values : slot == kBiasSlot ? bias : Array{};
    if (const int index = slot - kSlotCount; kHasNorms && index >= 0)
      source = norms[index / FusedNorm::kVectorCount].vectors[index % FusedNorm::kVectorCount];
    const int64_t offset = tap.exists ? weight.get_tap_offset(tap.row, tap.column) : 0;
    const bool saves = !kIsBackward && tap.exists && dense.values.data && block.item_block == 0;
    A* const saved = static_cast<A*>(dense.values.data);
    const int64_t saved_offset = dense.get_tap_offset(tap.row, tap.column);
    ROLLED for (int first = thread / kStagedCount; first < block.channel_count;
                first += kStep * kBatchSize) {
      Parameter<A> batch[kBatchSize] = {};
      UNROLLED for (int k = 0; k < kBatchSize; ++k) {
        const int index = first + k * kStep;
        if (source.data && index < block.channel_count)
          batch[k].load(source.data, source.dtype,
                        offset + (block.first_channel + index) * source.stride);
      }
      UNROLLED for (int k = 0; k < kBatchSize; ++k) {
        const int index = first + k * kStep;
        if (index >= block.channel_count) break;
        const A value = shared.weights[slot * kStagedStride + index] =
            batch[k].decode(source.dtype);
        if (saves)
          saved[saved_offset + (block.first_channel + index) * dense.values.stride] = value;
      }
    }
  }

  LANE_FN void run_thread(Shared& shared, const Block& block, uint32_t thread) const {
    uint32_t item_thread = thread;
    const int channel = plan.channel_threads.divmod(item_thread) * Width;
    if (channel >= block.channel_count || item_thread >= plan.item_threads) return;
    Registers registers{};
    UNROLLED for (int slot = 0; slot < kSlotCount - kIsBackward; ++slot) {
      UNROLLED for (int k = 0; k < Width; ++k) {
        registers.weights[slot].at[k] = shared.weights[slot * kStagedStride + channel + k];
      }
    }
    UNROLLED for (int n = 0; n < 2 * kHasNorms; ++n) {
      const A* parameters =
          shared.weights + (kSlotCount + n * FusedNorm::kVectorCount) * kStagedStride + channel;
      UNROLLED for (int k = 0; k < Width; ++k) {
        registers.norms[n][k].load(norms[n], parameters + k, kStagedStride);
      }
    }
    for (uint32_t item = block.item_block * plan.item_threads + item_thread; item < plan.item_count;
         item += plan.item_block_count * plan.item_threads)
      run_item(registers, block, block.first_channel + channel, item);
    if constexpr (kIsBackward) {
      UNROLLED for (int slot = 0; slot < kSlotCount; ++slot) {
        UNROLLED for (int k = 0; k < Width; ++k) {
          shared.sums[slot][thread * Width + k] = registers.sums[slot].at[k];
        }
      }
    }
  }

  // Returns the smallest n >= 0 for which `n * divisor` is at least `distance`.
  static LANE_FN int count_steps(int distance, const FastDivmod& divisor) {
    return distance > 0 ? divisor.quotient(distance - 1) + 1 : 0;
  }

  // The steps in [begin, begin + count).
  struct Range {
    int begin, count;

    LANE_FN Range(int begin, int end) : begin(begin), count(std::max(end - begin, 0)) {}
    LANE_FN bool contains(int step) const { return is_in_range(step - begin, count); }
  };

  // Walks down one column of a tensor. The offset may wrap around while it is outside the tensor.
  struct Cursor {
    T* data;
    uint32_t offset, stride;

    LANE_FN Cursor(const StridedTensor<2>& tensor, int sample, int channel, int row, int column,
                   int rows_per_step)
        : data(pin_address(static_cast<T*>(tensor.data) +
                           (channel * tensor.channel_stride + column * tensor.strides[1]))),
          offset(sample * tensor.sample_stride + row * tensor.strides[0]),
          stride(rows_per_step * tensor.strides[0]) {}
  };

  BLOCK_FN void run_item(Registers& registers, const Block& block, int channel,
                         uint32_t item) const {
    const AxisPlan &rows = plan.rows, &columns = plan.columns;
    uint32_t column_lattice = plan.item_columns.divmod(item);
    const int column_in_lattice = plan.lattice_columns.divmod(column_lattice);
    const int column = column_lattice + column_in_lattice * plan.column_lattice_count;
    if (column >= plan.column_count) return;
    const int lattice = plan.lattices.divmod(item), lattice_count = plan.lattices.divisor;
    const int row = lattice + plan.tiles.divmod(item) * plan.tile_size * lattice_count;
    const int sample = item, tap_count = block.row.tap_count;
    const int lattice_step = kIsBackward ? 1 : plan.lattice_step;
    const auto count_centers = [&](int limit) INLINED {
      return std::min(count_steps(limit - row, plan.lattices), int{plan.tile_size});
    };

    // Step n loads the window row `window_row + n * tap_spacing`. It completes a center at
    // `first_store`, and again after each `lattice_step`.
    const int first_store = std::max(tap_count - 1, 0);
    const int center_count =
        column < block.column.center_count ? count_centers(block.row.center_count) : 0;
    const int load_end = center_count ? (center_count - 1) * lattice_step + first_store + 1 : 0;
    const int window_row = block.row.window_origin + rows.window_step * row;
    const int window_column = block.column.window_origin + columns.window_step * column;
    const Range window_steps(
        count_steps(-window_row, plan.row_spacing),
        std::min(count_steps(rows.window_size - window_row, plan.row_spacing), load_end));
    bool has_column[Columns], has_any_column = false;
    UNROLLED for (int j = 0; j < Columns; ++j) {
      has_column[j] = tap_count > 0 && j < block.column.tap_count &&
                      is_in_range(window_column + j * columns.tap_spacing, columns.window_size);
      has_any_column |= has_column[j];
    }
    // An input that no output reads must not reach the weight's gradient, since it may be NaN.
    const bool reads_input = kIsBackward && input.data && has_any_column && window_steps.count;
    const Range input_steps(
        std::max(window_steps.begin - first_store, 0),
        reads_input ? std::min(window_steps.begin + window_steps.count, center_count) : 0);
    // The first phase sums grad_output at its own center indices, which cover each element once.
    const bool adds_bias = kIsBackward && sums_bias && block.row_phase == 0 &&
                           block.column_phase == 0 && column < columns.window_size;
    const int bias_count = adds_bias ? count_centers(rows.window_size) : 0;

    const int center_row = block.row_phase + rows.phase_count * row;
    const int center_column = block.column_phase + columns.phase_count * column;
    const int center_rows = rows.phase_count * lattice_count;
    // Rows of padding add nothing to a sum, but backward must still load the inputs.
    const int skipped_count = kIsBackward ? 0 : std::min(window_steps.begin, first_store);
    Cursor source(window, sample, channel, window_row + skipped_count * rows.tap_spacing, 0,
                  rows.tap_spacing);
    Cursor target(result, sample, channel, center_row, center_column, center_rows);
    Cursor centers(input, sample, channel, center_row, center_column, center_rows);
    Cursor terms(window, sample, channel, row, column, lattice_count);
    const T* taps[Columns];
    UNROLLED for (int j = 0; j < Columns; ++j) {
      taps[j] = Cursor(window, 0, channel, 0, window_column + j * columns.tap_spacing, 0).data;
    }

    Lanes partial[Rows], inputs[Rows] = {};
    UNROLLED for (Lanes& sum : partial) sum = registers.weights[kBiasSlot];
    int next_store = first_store;
    const int store_end = result.data ? load_end : 0, step_count = std::max(load_end, bias_count);
    ROLLED for (int first_step = skipped_count; first_step < step_count; first_step += Depth) {
      Packed window_rows[Depth][Columns], input_rows[Depth];
      UNROLLED for (int n = 0; n < Depth; ++n) {
        const bool has_row = window_steps.contains(first_step + n);
        UNROLLED for (int j = 0; j < Columns; ++j) {
          window_rows[n][j].load(taps[j], source.offset, has_row & has_column[j]);
        }
        if (kIsBackward)
          input_rows[n].load(centers.data, centers.offset, input_steps.contains(first_step + n));
        constexpr int kAhead = std::max(Depth, 4), kTap = (Columns - 1) / 2;
        prefetch_to_l2(taps[kTap], source.offset + kAhead * source.stride,
                       window_steps.contains(first_step + n + kAhead) & has_column[kTap]);
        if (kIsBackward)
          prefetch_to_l2(centers.data, centers.offset + kAhead * centers.stride,
                         input_steps.contains(first_step + n + kAhead));
        source.offset += source.stride, centers.offset += centers.stride;
      }
      UNROLLED for (int n = 0; n < Depth; ++n) {
        Lanes values[Columns];
        UNROLLED for (int j = 0; j < Columns; ++j) values[j] = window_rows[n][j].widen();
        if (kHasNorms && has_input_norm) {
          UNROLLED for (int j = 0; j < Columns; ++j) {
            const bool is_padding = !(window_steps.contains(first_step + n) & has_column[j]);
            values[j] = is_padding ? Lanes{} : apply_norm(registers, 0, values[j]);
          }
        }
        if constexpr (kIsBackward) {
          UNROLLED for (int r = Rows - 1; r > 0; --r) inputs[r] = inputs[r - 1];
          inputs[0] = input_rows[n].widen();
        }
        add_row(registers, values, inputs, partial);
        const int step = first_step + n;
        const bool is_complete = kIsBackward ? step >= first_store : step == next_store;
        const bool stores = is_complete & (step < store_end);
        if (tap_count == Rows) {
          Packed::narrow(apply_norm(registers, 1, partial[Rows - 1]).at)
              .store(target.data, target.offset, stores);
        } else if (stores) {
          // The later sums have unused rows with zero weights, which would spread a NaN.
          Lanes sum = partial[0];
          UNROLLED for (int r = 1; r < Rows - 1; ++r) sum = r == first_store ? partial[r] : sum;
          Packed::narrow(apply_norm(registers, 1, sum).at).store(target.data, target.offset);
        }
        if (is_complete) target.offset += target.stride, next_store += lattice_step;
      }
      if (kIsBackward && sums_bias) {
        UNROLLED for (int n = 0; n < Depth; ++n, terms.offset += terms.stride) {
          input_rows[n].load(terms.data, terms.offset, first_step + n < bias_count);
        }
        UNROLLED for (const Packed& packed : input_rows) {
          const Lanes term = packed.widen();
          UNROLLED for (int k = 0; k < Width; ++k) registers.sums[kBiasSlot].at[k] += term.at[k];
        }
      }
    }
  }

  BLOCK_FN Lanes apply_norm(const Registers& registers, int index, Lanes values) const {
    UNROLLED for (int k = 0; k < Width * kHasNorms; ++k) {
      values.at[k] = registers.norms[index][k].apply(norms[index], values.at[k]);
    }
    return values;
  }

  // partial[r] is the sum of the center whose row tap r is this row, and inputs[r] its input.
  static BLOCK_FN void add_row(Registers& registers, const Lanes* values, const Lanes* inputs,
                               Lanes* partial) {
    UNROLLED for (int r = Rows - 1; r >= 0; --r) {
      partial[r] = r > 0 ? partial[r - 1] : registers.weights[kBiasSlot];
      UNROLLED for (int j = 0; j < Columns; ++j) {
        UNROLLED for (int k = 0; k < Width; ++k) {
          A &sum = partial[r].at[k], &gradient = registers.sums[r * Columns + j].at[k];
          sum = add_product(sum, values[j].at[k], registers.weights[r * Columns + j].at[k]);
          if (kIsBackward) gradient = add_product(gradient, values[j].at[k], inputs[r].at[k]);
        }
      }
    }
  }

  LANE_FN void write_partials(const Shared& shared, const Block& block, int thread) const {
    if (!partials) return;
    const int span = plan.channel_threads.divisor * Width, tap_count = dense.values.stride;
    const bool is_first_phase = block.row_phase == 0 && block.column_phase == 0;
    ROLLED for (uint32_t index = thread; index < span * kSlotCount; index += kThreads) {
      const int slot = plan.channel_threads.quotient(index / Width), lane = index - slot * span;
      const Tap tap = locate_tap(block, slot);
      if (!(slot == kBiasSlot ? is_first_phase : tap.exists) || lane >= block.channel_count)
        continue;
      A sum = 0;
      for (uint32_t k = 0; k < plan.item_threads; ++k) sum += shared.sums[slot][k * span + lane];
      const int64_t row = block.item_block * (tap_count + 1) +
                          (tap.exists ? dense.get_tap_offset(tap.row, tap.column) : tap_count);
      static_cast<A*>(partials)[row * plan.channel_count + block.first_channel + lane] = sum;
    }
  }
};

// The finalize op that sums backward's partials. An output with null data is skipped.
template <class A>
struct SumWeightGradients {
  using Accumulator = SumAccumulator;
  PartialStates<Accumulator, A> states;
  int64_t tap_count, channel_count;
  Array grad_weight, grad_bias;

  LANE_FN auto load_state(int64_t value, int64_t partial_index, int64_t) const {
    return states.at(partial_index, value);
  }

  LANE_FN void write(int64_t value, const Values<double, 1>& sum) const {
    const int64_t tap = value / channel_count, channel = value % channel_count;
    const Array output = tap < tap_count ? grad_weight : grad_bias;
    if (output.data)
      store_element<A>(output, tap < tap_count ? channel * tap_count + tap : channel, sum.at[0]);
  }
};

}  // namespace paddle_ops::convolution
