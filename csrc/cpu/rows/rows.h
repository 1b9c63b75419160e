// The CPU's row loops. A batch has one row per vector lane. Each row occupies a power of two of
// lanes (a full vector if it is long), and a pairwise tree reduction leaves one result in each
// lane, so that no instruction operates on a single row.
#pragma once

#include "core/launch_context.h"
#include "core/pattern.h"
#include "cpu/accessor.h"
#include "cpu/memory.h"
#include "cpu/threads.h"
#include "ops/reduce.h"

namespace paddle_ops::cpu {

// Combines each Span adjacent lanes of Span vectors.
template <class Op, int Span, class V>
LANE_FN V combine_adjacent(const V* vectors) {
  if constexpr (Span == 1) {
    return *vectors;
  } else {
    const V a = combine_adjacent<Op, Span / 2>(vectors);
    const V b = combine_adjacent<Op, Span / 2>(vectors + Span / 2);
    return Op::combine(deinterleave_lanes<0>(a, b), deinterleave_lanes<1>(a, b));
  }
}

// Rows of at most Span elements, or of any length if Span is the vector width. Loads and stores are
// full vectors, which may overrun the batch by less than one vector.
template <class V, int Span, bool HasGaps = false>
struct RowBatch {
  using Index = Signed<V>;
  static constexpr int kRows = kLanes<V>, kRowsPerVector = kRows / Span;
  int length;
  int64_t pitch;  // from one row of x to the next; `length`, unless HasGaps
  int prefetch_rows = std::max(kRows, kPrefetchDistance / length);
  Index row_of_lane, padded_source, row_of_element;
  Index in_row;  // which lanes of a row's last vector belong to it

  explicit RowBatch(int length) : length(length), pitch(length) {
    const Index lanes = get_lane_indices<V>();
    row_of_lane = lanes / Span;
    padded_source = row_of_lane * length + lanes % Span;
    row_of_element =
        from_lanes<Index>([&](int k) { return std::min(k / length, kRowsPerVector - 1); });
    in_row = lanes % Span < (length - 1) % Span + 1;
  }

  // Reduces term(x, the row's lane of `row_values`) over each row.
  template <class Op, class T, class Term>
  LANE_FN V reduce(const T* x, V row_values, Term term) const {
    const V identity = Op::template identity<V>();
    const auto terms = [&](int k, V values) INLINED {
      return term(values, permute(row_values, row_of_lane + k * kRowsPerVector));
    };
    const int last = (length - 1) / kRows * kRows;
    V leaves[Span];
    const T* row = x + last;
    // The rows advance in lockstep. Later rows are prefetched in memory order, or row by row if
    // memory order would fetch the gaps between them.
    const int64_t prefetch_stride = HasGaps ? pitch : kRows,
                  prefetch_advance = HasGaps ? kRows : kRows * kRows;
    const T* prefetch_address = x + prefetch_rows * pitch;
    static_for<Span>([&](auto k) INLINED {
      __builtin_prefetch(prefetch_address + k * prefetch_stride);
      const V values = Span < kRows ? permute(load<V>(row), padded_source) : load<V>(row);
      leaves[k] = in_row ? terms(k, values) : identity;
      row += kRowsPerVector * pitch;
    });
    if constexpr (Span < kRows) return Op::combine(identity, combine_adjacent<Op, Span>(leaves));
    // Equal terms have correlated rounding errors, so chains of sums are short except for half
    // types.
    constexpr int kMaxChainLength = sizeof(T) == 2 ? kMaxRowLength : 16 * kRows;
    V total = identity;
    for (int at = 0;;) {
      for (const int stop = std::min(last, at + kMaxChainLength); at < stop; at += kRows) {
        row = x + at, prefetch_address += prefetch_advance;
        static_for<Span>([&](auto k) INLINED {
          __builtin_prefetch(prefetch_address + k * prefetch_stride);
          leaves[k] = Op::combine(leaves[k], terms(k, load<V>(row)));
          row += pitch;
        });
      }
      total = Op::combine(total, combine_adjacent<Op, Span>(leaves));
      if (kMaxChainLength == kMaxRowLength || at == last) return total;
      static_for<Span>([&](auto k) INLINED { leaves[k] = identity; });
    }
  }

  // Writes dx = weight * row_gradient in ascending order, so each store overwrites the last
  // overrun.
  template <class GradientOp, class T>
  LANE_FN void write_gradient(const GradientOp& gradient_op, const T* x, V out, V row_gradient,
                              T* dx) const {
    for (int k = 0; k < Span; ++k) {
      const Index rows = row_of_element + k * kRowsPerVector;
      const V row_out = permute(out, rows), lane_gradient = permute(row_gradient, rows);
      int at = 0;
      if constexpr (!GradientOp::kReadsRows && Span == kRows && sizeof(T) == 2) {
        // This loop is store-bound, and a vector holds twice as many 16-bit values as V has lanes.
        const auto fill_value = splat<Vector<uint16_t>>(narrow(lane_gradient, T{})[0]);
        for (; at + kRows < length; at += 2 * kRows)
          std::memcpy(static_cast<void*>(dx + at), &fill_value, sizeof fill_value);
      }
      for (; at < (Span < kRows ? 1 : length); at += kRows) {
        store(dx + at,
              gradient_op.compute_weight(GradientOp::kReadsRows ? load<V>(x + at) : V{}, row_out) *
                  lane_gradient);
      }
      x += kRowsPerVector * pitch, dx += kRowsPerVector * length;
    }
  }
};

template <class V, int Span = 1, class Body>
void with_row_batch(int length, Body body) {
  if constexpr (Span < kLanes<V>) {
    if (length > Span) return with_row_batch<V, 2 * Span>(length, body);
  }
  body(RowBatch<V, Span>(length));
}

// The distance between rows, if they are contiguous and evenly spaced; else 0.
inline int64_t get_row_pitch(const Layout& layout) {
  const OffsetCalculator calculator(layout, kRowInput);
  const int64_t length = Pattern(layout).inner;
  if (calculator.is_dense()) return length;
  if (length == 1 && calculator.rank == 1) return calculator.stride[0];
  const bool is_strided =
      calculator.rank == 2 && calculator.stride[0] == 1 && calculator.size[0] == length;
  return is_strided && calculator.stride[1] > length ? calculator.stride[1] : 0;
}

// Calls body(first row, rows, x, pitch, dx) for runs of rows that partition [0, rows). The arrays
// have capacity for full batches plus one vector: at the end of a thread's range, and for unevenly
// spaced rows, they are padded copies.
template <class T, class V, class Body>
void for_each_row_run(const Layout& layout, bool reads_input, Body body) {
  constexpr int kBatch = kLanes<V>, kRunElements = 8192;
  constexpr int kCapacity = std::max(kMaxRowLength * kBatch, kRunElements) + kBatch;
  struct Copies {
    alignas(64) T x[kCapacity], dx[kCapacity];
  };
  const Pattern pattern(layout);
  const int64_t length = pattern.inner, rows = pattern.segments;
  const int64_t run_rows =
      std::max<int64_t>(1, std::min(kBufferElements, kRunElements / length) / kBatch) * kBatch;
  T* const dx = reinterpret_cast<T*>(layout.operands[kRowGradInput].data);
  const int64_t pitch = reads_input ? get_row_pitch(layout) : 0;
  Accessor x;
  x.bind(layout, kRowInput, kDType<T>);
  parallel_for(ceil_div<int64_t>(rows, kBatch), kBatch * length, [&](int64_t begin, int64_t end) {
    auto& [x_copy, dx_copy] = get_thread_buffers<Copies>();
    end = std::min(end * kBatch, rows);
    for (int64_t row = begin * kBatch, count; row < end; row += count) {
      const int64_t unpadded_rows =
          (end - row - ceil_div<int64_t>(kBatch, length)) / kBatch * kBatch;
      count = std::min(run_rows, unpadded_rows > 0 ? unpadded_rows : end - row);
      const int64_t first = row * length, elements = count * length;
      const bool direct = pitch && unpadded_rows > 0;
      const T* const from =
          direct ? reinterpret_cast<T*>(layout.operands[kRowInput].data) + row * pitch : x_copy;
      if (reads_input && !direct) {
        for (int64_t at = 0; at < elements; at += kBufferElements) {
          x.read(first + at, std::min(kBufferElements, elements - at), x_copy + at);
        }
        std::fill_n(x_copy + elements, (-count & (kBatch - 1)) * length + kBatch, T{});
      }
      body(row, static_cast<int>(count), from, direct ? pitch : length,
           dx && unpadded_rows > 0 ? dx + first : dx_copy);
      if (dx && unpadded_rows <= 0) std::copy_n(dx_copy, elements, dx + first);
    }
  });
}

// Like for_each_row_run, with the RowBatch for the row length: body(batch, first row, rows, x, dx).
template <class T, class V, class Body>
void for_each_batched_run(const Layout& layout, bool reads_input, Body body) {
  const int length = Pattern(layout).inner;
  const auto run_all = [&](const auto shared) {
    const auto run = [&](int64_t first, int rows, const T* x, int64_t pitch, T* dx) {
      auto batch = shared;  // a local copy, which no store aliases
      batch.pitch = pitch;
      body(batch, first, rows, x, dx);
    };
    for_each_row_run<T, V>(layout, reads_input, run);
  };
  if (reads_input && get_row_pitch(layout) > length)
    return run_all(RowBatch<V, kLanes<V>, true>(length));
  with_row_batch<V>(length, run_all);
}

// This backend stores no tie mask: its backward compares x with the result again.
inline int64_t get_tie_mask_bytes(const Layout&, int /*element_bytes*/) { return 0; }

template <class Op, class T, class Out>
void reduce_rows(const Layout& layout, LaunchContext&) {
  using V = Vector<typename Op::template Accumulator<T>>;
  Out* const out = reinterpret_cast<Out*>(layout.operands[kRowResult].data);
  const auto run = [&](const auto& batch, int64_t first, int rows, const T* x, T*) INLINED {
    Out* const to = out + first;
    const auto identity_term = [](V v, V) INLINED { return v; };
    for (int row = 0; row < rows; row += kLanes<V>) {
      const V total = batch.template reduce<Op>(x + row * batch.pitch, V{}, identity_term);
      store(to + row, Op::finalize(total, batch.length), std::min(kLanes<V>, rows - row));
    }
  };
  for_each_batched_run<T, V>(layout, true, run);
}

template <class GradientOp, class T>
void broadcast_gradient(const Layout& layout, GradientOp gradient_op, LaunchContext&) {
  using V = Vector<Compute<T>>;
  Accessor results, grad_accessor;
  results.bind(layout, kRowResult, kDType<T>, OffsetCalculator::kNonReducedAxes);
  grad_accessor.bind(layout, kRowGradOutput, kDType<T>, OffsetCalculator::kNonReducedAxes);
  const auto run = [&](const auto& batch, int64_t first, int rows, const T* x, T* dx) INLINED {
    Buffer grad_buffer, out_buffer;
    const T* const grad_output = grad_accessor.view<T>(first, rows, grad_buffer);
    const T* const out =
        GradientOp::kReadsRows ? results.view<T>(first, rows, out_buffer) : grad_output;
    const auto weight = [&](V v, V o) INLINED { return gradient_op.compute_weight(v, o); };
    for (int row = 0; row < rows; row += kLanes<V>) {
      const int lanes = std::min(kLanes<V>, rows - row);
      const T* const from = x + row * batch.pitch;
      const V row_out = load<V>(out + row, lanes);
      V weights{};
      if constexpr (GradientOp::kReadsRows)
        weights = batch.template reduce<Sum>(from, row_out, weight);
      const V row_gradient = gradient_op.compute_row_gradient(load<V>(grad_output + row, lanes),
                                                              weights, batch.length);
      batch.write_gradient(gradient_op, from, row_out, row_gradient, dx + row * batch.length);
    }
  };
  for_each_batched_run<T, V>(layout, GradientOp::kReadsRows, run);
}

}  // namespace paddle_ops::cpu
