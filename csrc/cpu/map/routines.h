// A type-erased pass, so that the task code is compiled once for all passes.
#pragma once

#include "core/partials.h"

namespace paddle_ops::cpu {

// An operand's address in a RunBatch. A broadcast input is in the compute type, with one value per
// run for Strategy::kSegments and one per element for kColumns.
struct Slot {
  void* data;               // null for an unused output
  int64_t step;             // bytes from one run to the next
  int64_t prefetch_offset;  // in elements
};

// The reduction's states: one in float64 per run, or one in the compute type per element.
struct StateSlot {
  void* data;  // null if nothing is reduced
  int64_t step;
  int64_t plane_stride;  // elements between a state's values
  int64_t term_count;    // terms already in each element's state
};

// Rows that share their broadcast values and states, `pitch` elements apart in every operand.
struct RowBlock {
  int64_t rows = 1, pitch = 0;
};

// Applies a pass to `runs` runs of `length` elements.
using Run = void (*)(const void* pass, const Slot* slots, const StateSlot& states, int64_t runs,
                     int64_t length, RowBlock row_block);

// Operations on arrays of states, whose values are `plane_stride` elements apart.
template <class A>
struct StateRoutines {
  int width = 0;
  void (*clear)(A* states, int64_t plane_stride, int64_t count);
  void (*clear_wide)(double* states, int64_t plane_stride, int64_t count);
  // Reduces [rows_per_merged_row][segments][inner] to [segments].
  void (*gather)(A* states, int64_t plane_stride, int64_t rows_per_merged_row, int64_t segments,
                 int64_t inner);
  // Writes the result of the k-th reduced output to plane k.
  void (*project)(A* states, int64_t plane_stride, int64_t count);
};

template <class A>
struct Routines {
  const void* pass;
  Roles roles;
  DType io_dtype;
  Run segments, columns;  // process one row at a time
  Run row_blocks;         // null unless the pass reduces and has high register pressure
  // Takes an array for each broadcast input; null if the pass has no prepare().
  void (*prepare)(const void* pass, A* const* broadcast, int64_t count);
  StateRoutines<A> states;
};

template <class A>
Partials run_tasks(const Layout& layout, const Routines<A>& routines, Reductions reductions,
                   const LaunchContext& context);

}  // namespace paddle_ops::cpu
