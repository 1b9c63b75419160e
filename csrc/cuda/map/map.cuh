// The host side of CUDA's map loop: computes the tiling and launches the kernel for each chunk.
#pragma once

#include "cuda/map/chunks.h"
#include "cuda/map/finalize.cuh"
#include "cuda/map/kernel.cuh"
#include "cuda/map/transpose.cuh"

namespace paddle_ops::cuda {

inline Accessor make_accessor(const Layout& layout, Roles roles, int slot,
                              const KernelConfig& kernel, const Tiling& tiling) {
  const bool is_indexed_by_value =
      has_bit(roles.reduced | (kernel.uses_async_copy ? roles.broadcast : 0), slot);
  Accessor operand(
      layout, slot, kernel.lanes,
      is_indexed_by_value ? OffsetCalculator::kNonReducedAxes : OffsetCalculator::kAllAxes);
  if (tiling.strategy == Strategy::kStriped) operand.stripe();
  if (tiling.has_matrix_per_segment() && has_bit(roles.broadcast, slot) && operand.data)
    operand.mode = Accessor::kRepeated;
  if (has_bit(roles.bit_masks, slot) && operand.mode == Accessor::kWide && tiling.matrix_size % 8)
    operand.mode = Accessor::kUnaligned;
  return operand;
}

// A finalize op that merges a chunk's partial states into those of the whole layout.
template <class R, class A>
struct MergeChunk {
  using Accumulator = R;
  PartialStates<R, A> chunk;
  Accessor merged;
  int64_t plane_stride;
  bool accumulates;

  LANE_FN auto load_state(int64_t value, int64_t partial_index, int64_t) const {
    return chunk.at(partial_index, value);
  }

  LANE_FN void write(int64_t value, const Values<double, R::kWidth>& state) const {
    A* const at = reinterpret_cast<A*>(merged.data) + merged.get_offset(value);
    write_planes(
        at, plane_stride,
        accumulates ? R::combine(read_planes<double, R::kWidth>(at, plane_stride), state) : state);
  }
};

template <class P, class A, int Bytes>
class MapLauncher {
  using R = typename P::Reduction;
  static constexpr KernelConfig kConfig = MapTypes<P, A, Bytes>::kConfig;
  static constexpr Roles kRoles = P::get_roles();

 public:
  MapLauncher(const Layout& layout, const P& pass, Reductions reductions,
              const LaunchContext& context)
      : pass_(pass),
        reductions_(reductions),
        context_(context),
        state_width_(reductions == Reductions::kKeepPartials ||
                             get_requested_reductions(layout, kRoles)
                         ? R::kWidth
                         : 0) {}

  Partials run(const Layout& layout) const {
    if (is_one_chunk(layout)) return run_chunk(layout, true);
    for (int slot = kRoles.inputs; slot < kRoles.get_slot_count(); ++slot)
      clear_if_bit_mask(layout, slot);
    if constexpr (R::kWidth > 0) {
      if (state_width_) return reduce_chunks(layout);
    }
    for_each_chunk(layout, [&](const Layout& chunk, bool) { run_chunk(chunk, false); });
    return {};
  }

 private:
  Partials run_chunk(const Layout& layout, bool is_only_chunk) const {
    MapArguments<P> arguments{
        Tiling(Pattern(layout), kConfig, state_width_, get_sm_count(context_.device_index)), pass_};
    const Tiling& tiling = arguments.tiling;
    arguments.is_reversed = layout.is_reversed,
    arguments.follows_finalize = layout.follows_finalize;
    arguments.is_dense = true;
    arguments.has_full_packs = tiling.strategy != Strategy::kStriped;
    for (int slot = 0; slot < kRoles.get_slot_count(); ++slot) {
      const Accessor& operand = arguments.operands[slot] =
          make_accessor(layout, kRoles, slot, kConfig, tiling);
      const bool is_output = slot >= kRoles.inputs;
      if (has_bit(kRoles.get_full_size_slots(), slot))
        arguments.has_full_packs &= operand.supports_full_packs(is_output);
      if (has_bit(kRoles.get_per_element_slots(), slot))
        arguments.is_dense &= !operand.carries && (is_output || operand.mode == Accessor::kWide);
      if (is_only_chunk && is_output && operand.mode != Accessor::kWide)
        clear_if_bit_mask(layout, slot);
    }
    Partials partials{nullptr, tiling.partial_count, tiling.value_count};
    const bool writes_outputs =
        is_only_chunk && tiling.partial_count == 1 && reductions_ == Reductions::kWriteOutputs;
    if (state_width_ && !writes_outputs) allocate(partials);
    arguments.reduces = state_width_, arguments.partials = partials.memory.get();
    launch(
        map_kernel<MapTypes<P, A, Bytes>>, tiling.blocks, tiling.threads, 0, context_, arguments,
        kConfig.uses_async_copy ? LaunchMode::kProgrammaticDependent : LaunchMode::kStreamOrdered);
    return partials;
  }

  // Merges the chunks into one partial state per value, which is addressed through a reduced slot.
  Partials reduce_chunks(Layout layout) const {
    constexpr int kSlot = std::countr_zero(P::kReducedSlots);
    Partials merged{nullptr, 1, 1};
    for (Axis& axis : layout.axes)
      axis.stride[kSlot] = axis.is_non_reduced
                               ? std::exchange(merged.value_count, merged.value_count * axis.size)
                               : 0;
    allocate(merged);
    layout.operands[kSlot] = {static_cast<char*>(merged.memory.get()), kDType<A>};
    for_each_chunk(layout, [&](const Layout& chunk, bool accumulates) {
      const Partials partials = run_chunk(chunk, false);
      const Accessor merged_accessor(chunk, kSlot, 1, OffsetCalculator::kNonReducedAxes);
      finalize(MergeChunk<R, A>{partials.get_states<R, A>(), merged_accessor, merged.value_count,
                                accumulates},
               {partials.value_count, partials.partial_count}, context_);
    });
    return merged;
  }

  void allocate(Partials& partials) const {
    partials.memory = context_.allocate_workspace(sizeof(A) * R::kWidth * partials.partial_count *
                                                  partials.value_count);
  }

  // Threads or chunks that share bytes of a bit mask only set bits, so the mask must start at zero.
  void clear_if_bit_mask(const Layout& layout, int slot) const {
    if (has_bit(kRoles.bit_masks, slot) && layout.operands[slot].data)
      zero_memory(layout.operands[slot].data, get_mask_byte_count(layout.numel()), context_);
  }

  const P& pass_;
  const Reductions reductions_;
  const LaunchContext& context_;
  const int state_width_;  // 0 if nothing is reduced
};

inline void reorder_inputs(Layout& layout, Roles roles, const LaunchContext& context) {
  if (layout.numel() < kMinTransposeElementCount || !is_one_chunk(layout)) return;
  transpose_inputs(layout, roles, kMinTransposeAxisSize, [&](const Transposition& copy) {
    transpose(copy, context);
    layout.is_reversed = true, layout.follows_finalize = false;
  });
}

template <class P>
Partials run_map(Layout& layout, const P& pass, DType compute_dtype, Reductions reductions,
                 const LaunchContext& context) {
  reorder_inputs(layout, P::get_roles(), context);
  Partials partials;
  with_io_type<P>(layout, compute_dtype, [&]<class T>(T) {
    partials = MapLauncher<P, Compute<T>, sizeof(T)>(layout, pass, reductions, context).run(layout);
  });
  return partials;
}

}  // namespace paddle_ops::cuda
