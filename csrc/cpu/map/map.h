// The CPU's map loop. tasks.cpp passes each tile to the inner loops of runs.h.
#pragma once

#include "cpu/map/finalize.h"
#include "cpu/map/runs.h"
#include "cpu/map/transpose.h"

namespace paddle_ops::cpu {

inline void reorder_inputs(Layout& layout, Roles roles, const LaunchContext&) {
  if (layout.numel() >= kMinTransposeElementCount)
    transpose_inputs(layout, roles, kMinTransposeAxisSize, transpose);
}

template <class P>
Partials run_map(Layout& layout, const P& pass, DType compute_dtype, Reductions reductions,
                 const LaunchContext& context) {
  reorder_inputs(layout, P::get_roles(), context);
  Partials partials;
  with_io_type<P>(layout, compute_dtype, [&]<class T>(T) {
    using A = Compute<T>;
    Routines<A> routines{&pass, P::get_roles(), kDType<T>, run_segments<P, T>};
    // A pass without broadcast or reduced operands has a single segment.
    if constexpr (P::kBroadcastSlots || P::kReducedSlots)
      routines.columns = run_columns<P, T, false>;
    // Without state loads to save, a row block's strided stores make it slower.
    if constexpr (P::kReducedSlots && has_high_register_pressure(P::Reduction::kWidth,
                                                                 std::popcount(P::kBroadcastSlots)))
      routines.row_blocks = run_columns<P, T, true>;
    if constexpr (P::kHasPrepare) routines.prepare = prepare_arrays<P, A>;
    routines.states = make_state_routines<typename P::Reduction, A>();
    partials = run_tasks(layout, routines, reductions, context);
  });
  return partials;
}

}  // namespace paddle_ops::cpu
