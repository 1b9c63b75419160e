// Runs a Tiling's tiles on torch's threads: buffers operands, calls the inner loops, and reduces
// states.
#include <memory>

#include "cpu/accessor.h"
#include "cpu/map/routines.h"
#include "cpu/map/slice_splitter.h"
#include "cpu/map/tiling.h"
#include "cpu/threads.h"

namespace paddle_ops::cpu {
namespace {

// A list of slot indices.
class SlotList {
 public:
  void add(int slot) { slots_[size_++] = slot; }
  int size() const { return size_; }
  int operator[](int k) const { return slots_[k]; }

 private:
  int slots_[kMaxOperands], size_ = 0;
};

// The state that the threads of one call share.
template <class A>
struct Plan {
  const Routines<A>& routines;
  const bool reduces;
  const Tiling tiling;
  Accessor operands[kMaxOperands];
  SlotList per_element, constants, broadcast_inputs, reduced;  // per_element includes bit masks
  SliceSplitter splitter;
  bool needs_buffers = false;
  int64_t row_block_size = routines.row_blocks ? kRowBlockSize : 1;  // in merged rows
  Partials partials;

  Plan(const Layout& layout, const Routines<A>& routines, Reductions reductions,
       const LaunchContext& context)
      : routines(routines),
        reduces(reductions == Reductions::kKeepPartials ||
                get_requested_reductions(layout, routines.roles)),
        tiling(Pattern(layout), routines.io_dtype, reduces ? routines.states.width : 0,
               std::popcount(routines.roles.broadcast), get_thread_count(layout.numel())),
        partials{nullptr, tiling.get_partial_count(), tiling.get_value_count()} {
    const Roles roles = routines.roles;
    for (int slot = 0; slot < roles.get_slot_count(); ++slot) {
      Accessor& operand = operands[slot];
      if (!has_bit(roles.get_full_size_slots(), slot)) {
        operand.bind(layout, slot, kDType<A>, OffsetCalculator::kNonReducedAxes);
        (slot < roles.inputs ? broadcast_inputs : reduced).add(slot);
        continue;
      }
      operand.bind(layout, slot, routines.io_dtype);
      if (!operand.is_dense() && (operand.has_data() || slot < roles.inputs)) row_block_size = 1;
      if (operand.has_data()) {
        per_element.add(slot), splitter.add(operand);
        needs_buffers |= !operand.is_dense() && operand.get_run_length() < kMinInPlaceRunLength;
      } else if (slot < roles.inputs) {
        constants.add(slot), needs_buffers = true;
      }
    }
    if (reduces && (partials.partial_count > 1 || reductions == Reductions::kKeepPartials))
      partials.memory = context.allocate_workspace(sizeof(A) * routines.states.width *
                                                   partials.partial_count * partials.value_count);
  }
};

// The buffers and loops of one thread.
template <class A>
class Worker {
 public:
  explicit Worker(const Plan<A>& plan)
      : plan_(plan),
        t_(plan.tiling),
        routines_(plan.routines),
        width_(plan.reduces ? routines_.states.width : 0),
        // Padded for full-vector accesses.
        plane_stride_((t_.get_broadcast_width() + 31) / 16 * 16) {
    allocate_arrays();
    const int64_t prefetch_offset = t_.get_prefetch_distance(plan.row_block_size);
    for (int k = 0; k < plan.per_element.size(); ++k)
      slots_[plan.per_element[k]].prefetch_offset =
          plan.operands[plan.per_element[k]].get_memory_distance(prefetch_offset);
    for (int k = 0; k < plan.constants.size(); ++k) {
      void* const buffer = slots_[plan.constants[k]].data =
          buffers_.at[plan.per_element.size() + k].bytes;
      plan.operands[plan.constants[k]].read(0, std::min(kBufferElements, t_.get_matrix_size()),
                                            buffer);
    }
  }

  void run(const Tile& tile) {
    t_.strategy == Strategy::kSegments ? run_segments(tile) : run_columns(tile);
    if (width_) write_states(tile);
  }

 private:
  void allocate_arrays() {
    const bool needs_expansion = t_.strategy == Strategy::kColumns && t_.inner > 1;
    const int wide_planes = t_.strategy == Strategy::kSegments ? width_ : 0;
    const int64_t value_plane = needs_expansion ? (t_.tile_segments + 15) / 16 * 16 : 0;
    const int64_t elements =
        plan_.broadcast_inputs.size() * (plane_stride_ + value_plane) + width_ * plane_stride_;
    heap_.reset(new char[elements * sizeof(A) + wide_planes * plane_stride_ * sizeof(double) + 64]);
    A* next = reinterpret_cast<A*>(heap_.get() + (-reinterpret_cast<uintptr_t>(heap_.get()) & 63));
    for (int h = 0; h < plan_.broadcast_inputs.size(); ++h) {
      columns_[h] = std::exchange(next, next + plane_stride_);
      values_[h] = needs_expansion ? std::exchange(next, next + value_plane) : columns_[h];
    }
    states_ = next;
    wide_states_ = reinterpret_cast<double*>(next + width_ * plane_stride_);
    state_slot_.plane_stride = plane_stride_;
  }

  // Reads each broadcast input's value for each of the tile's segments.
  void read_broadcast_inputs(const Tile& tile) {
    for (int h = 0; h < plan_.broadcast_inputs.size(); ++h) {
      for (int64_t at = 0; at < tile.segments; at += kBufferElements) {
        plan_.operands[plan_.broadcast_inputs[h]].read(
            tile.first_value + at, std::min(kBufferElements, tile.segments - at), values_[h] + at);
      }
    }
    if (routines_.prepare) routines_.prepare(routines_.pass, values_, tile.segments);
  }

  // Both strategies write each segment's state to the start of states_.
  void run_segments(const Tile& tile) {
    read_broadcast_inputs(tile);
    if (width_) routines_.states.clear_wide(wide_states_, plane_stride_, tile.segments);
    // States are accumulated in float64 after each run.
    const int64_t max_run_length = plan_.needs_buffers ? kBufferElements
                                   : width_ ? kBufferElements * get_independent_state_count(width_)
                                            : kTaskElements;
    const int64_t length = tile.segment_length,
                  batch_size = std::max<int64_t>(1, max_run_length / length);
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t segment = 0; segment < tile.segments;) {
        const int64_t first = tile.first + row * t_.get_column_count() + segment * t_.inner;
        const RunBatch segment_batch = plan_.splitter.get_segment_batch(
            first, std::min(batch_size, tile.segments - segment), length);
        const bool has_multiple_runs = segment_batch.runs > 1;
        set_slot_pointers(values_, wide_states_, segment, has_multiple_runs);
        for (int64_t at = 0; at < length;) {
          const RunBatch batch =
              has_multiple_runs
                  ? segment_batch
                  : plan_.splitter.get_batch(first + at, std::min(max_run_length, length - at));
          run_batch(routines_.segments, batch);
          at += batch.count();
        }
        segment += segment_batch.runs;
      }
    }
    for (int k = 0; k < width_; ++k)
      std::copy_n(wide_states_ + k * plane_stride_, tile.segments, states_ + k * plane_stride_);
  }

  void run_columns(const Tile& tile) {
    const int64_t width = tile.segments * t_.inner;
    A* broadcast_inputs[kMaxOperands];
    if (!locate_broadcast_inputs(tile, broadcast_inputs))
      expand_broadcast_inputs(tile, broadcast_inputs);
    if (width_) routines_.states.clear(states_, plane_stride_, t_.rows_per_merged_row * width);
    state_slot_.term_count = 0;
    for (int64_t row = 0; row < tile.rows; row = state_slot_.term_count * t_.rows_per_merged_row) {
      RowBlock row_block{1, t_.rows_per_merged_row * t_.get_column_count()};
      while (row_block.rows < plan_.row_block_size &&
             row + (row_block.rows + 1) * t_.rows_per_merged_row <= tile.rows)
        ++row_block.rows;
      const int64_t first = tile.first + row * t_.get_column_count();
      const int64_t length = std::min(t_.rows_per_merged_row, tile.rows - row) * width;
      for (int64_t at = 0; at < length;) {
        const RunBatch batch =
            plan_.splitter.get_batch(first + at, std::min(kBufferElements, length - at));
        set_slot_pointers(broadcast_inputs, states_, at, batch.length);
        run_batch(row_block.rows > 1 ? routines_.row_blocks : routines_.columns, batch, row_block);
        at += batch.count();
      }
      state_slot_.term_count += row_block.rows;
    }
    if (width_)
      routines_.states.gather(states_, plane_stride_, t_.rows_per_merged_row, tile.segments,
                              t_.inner);
  }

  // Returns true if every broadcast input can be read in place, with one value per column.
  bool locate_broadcast_inputs(const Tile& tile, A** broadcast_inputs) const {
    if (t_.inner * t_.rows_per_merged_row > 1 || routines_.prepare) return false;
    for (int h = 0; h < plan_.broadcast_inputs.size(); ++h) {
      broadcast_inputs[h] = reinterpret_cast<A*>(
          plan_.operands[plan_.broadcast_inputs[h]].locate(tile.first_value, tile.segments));
      if (!broadcast_inputs[h]) return false;
    }
    return true;
  }

  // Writes each segment's broadcast values to all of its columns in a merged row.
  void expand_broadcast_inputs(const Tile& tile, A** broadcast_inputs) {
    using V = Vector<A>;
    const int64_t inner = t_.inner, rows_per_merged_row = t_.rows_per_merged_row,
                  width = tile.segments * inner;
    read_broadcast_inputs(tile);
    for (int h = 0; h < plan_.broadcast_inputs.size(); ++h) {
      A* const columns = broadcast_inputs[h] = columns_[h];
      const A* const values = values_[h];
      for (int64_t segment = 0; inner > 1 && segment < tile.segments; ++segment) {
        const V value = splat<V>(values[segment]);
        for (int64_t k = 0; k < inner; k += kLanes<V>) store(columns + segment * inner + k, value);
      }
      for (int64_t copies = 1; copies < rows_per_merged_row; copies *= 2)
        std::copy_n(columns, std::min(copies, rows_per_merged_row - copies) * width,
                    columns + copies * width);
    }
  }

  template <class State>
  LANE_FN void set_slot_pointers(A* const* broadcast_inputs, State* states, int64_t at,
                                 int64_t elements_per_run) {
    for (int h = 0; h < plan_.broadcast_inputs.size(); ++h)
      slots_[plan_.broadcast_inputs[h]] = {broadcast_inputs[h] + at,
                                           elements_per_run * int64_t{sizeof(A)}};
    state_slot_.data = width_ ? states + at : nullptr;
    state_slot_.step = elements_per_run * sizeof(State);
  }

  LANE_FN void run_batch(Run run, const RunBatch& batch, RowBlock row_block = {}) {
    const int64_t first = batch.first, count = batch.count();
    unsigned buffered_outputs = 0;
    for (int k = 0; k < plan_.per_element.size(); ++k) {
      const int slot_index = plan_.per_element[k];
      const Accessor& operand = plan_.operands[slot_index];
      Slot& slot = slots_[slot_index];
      const bool is_strided = batch.is_strided && operand.get_run_length() == batch.length;
      slot.step = is_strided ? operand.get_pitch() : batch.length * element_bytes_;
      if ((slot.data = operand.locate(first, is_strided ? batch.length : count))) continue;
      slot.data = buffers_.at[k].bytes;
      if (slot_index < routines_.roles.inputs)
        operand.read(first, count, slot.data);
      else
        buffered_outputs |= 1u << slot_index;
    }
    run(routines_.pass, slots_, state_slot_, batch.runs, batch.length, row_block);
    for (; buffered_outputs; buffered_outputs &= buffered_outputs - 1) {
      const int slot_index = std::countr_zero(buffered_outputs);
      plan_.operands[slot_index].write(first, count, slots_[slot_index].data);
    }
  }

  void write_states(const Tile& tile) {
    const Partials& partials = plan_.partials;
    if (A* const partial_states = static_cast<A*>(partials.memory.get())) {
      for (int k = 0; k < width_; ++k) {
        std::copy_n(states_ + k * plane_stride_, tile.segments,
                    partial_states +
                        (k * partials.partial_count + tile.partial_index) * partials.value_count +
                        tile.first_value);
      }
      return;
    }
    routines_.states.project(states_, plane_stride_, tile.segments);
    for (int k = 0; k < plan_.reduced.size(); ++k) {
      const Accessor& output = plan_.operands[plan_.reduced[k]];
      for (int64_t at = 0; output.has_data() && at < tile.segments; at += kBufferElements)
        output.write(tile.first_value + at, std::min(kBufferElements, tile.segments - at),
                     states_ + k * plane_stride_ + at);
    }
  }

  const Plan<A>& plan_;
  const Tiling& t_;
  const Routines<A>& routines_;
  const int width_;  // of a state; 0 if nothing is reduced
  const int64_t plane_stride_;
  const int element_bytes_ = get_element_size(routines_.io_dtype);
  Values<Buffer, kMaxFullSizeOperands>& buffers_ =
      get_thread_buffers<Values<Buffer, kMaxFullSizeOperands>>();
  std::unique_ptr<char[]> heap_;
  A *values_[kMaxOperands], *columns_[kMaxOperands];  // per broadcast input
  A* states_;
  double* wide_states_;
  Slot slots_[kMaxOperands] = {};
  StateSlot state_slot_{};
};

}  // namespace

template <class A>
Partials run_tasks(const Layout& layout, const Routines<A>& routines, Reductions reductions,
                   const LaunchContext& context) {
  Plan<A> plan(layout, routines, reductions, context);
  parallel_for(plan.tiling.get_tile_count(), plan.tiling.get_tile_numel(),
               [&](int64_t begin, int64_t end) {
                 Worker<A> worker(plan);
                 for (int64_t k = 0; k < end - begin; ++k)
                   worker.run(Tile(plan.tiling, layout.is_reversed ? end - 1 - k : begin + k));
               });
  return std::move(plan.partials);
}

template Partials run_tasks(const Layout&, const Routines<float>&, Reductions,
                            const LaunchContext&);
template Partials run_tasks(const Layout&, const Routines<double>&, Reductions,
                            const LaunchContext&);
template Partials run_tasks(const Layout&, const Routines<int32_t>&, Reductions,
                            const LaunchContext&);
template Partials run_tasks(const Layout&, const Routines<int64_t>&, Reductions,
                            const LaunchContext&);

}  // namespace paddle_ops::cpu
