// CUDA's row loops. A block copies consecutive rows to shared memory, where one thread group
// processes each row.
#pragma once

#include <functional>

#include "cuda/rows/row_loader.cuh"
#include "cuda/runtime.cuh"
#include "ops/reduce.h"

namespace paddle_ops::cuda {

template <class T, int N>
struct alignas(N * sizeof(T)) AlignedVector {
  T at[N];
};

// The elements of one row that a thread processes.
template <class T, int N>
struct RowFragment {
  AlignedVector<T, N>* vectors;
  uint32_t row, thread_rank, group_size, count;
  bool is_valid;

  LANE_FN uint32_t get_thread_index() const { return row * group_size + thread_rank; }

  template <class Op, class A>
  LANE_FN A reduce() const {
    A total = Op::template identity<A>();
#pragma unroll(N >= 4 ? 2 : 4)
    for (uint32_t k = thread_rank; k < count; k += group_size) {
      const AlignedVector<T, N> vector = vectors[k];
      A sum = widen<A>(vector.at[0]);
#pragma unroll
      for (int j = 1; j < N; ++j) sum = Op::combine(sum, widen<A>(vector.at[j]));
      total = Op::combine(total, sum);
    }
    return all_reduce_in_group(total, group_size, [](A a, A b) { return Op::combine(a, b); });
  }

  // Returns a bit for each element that equals `result`, with the first element in bit 0.
  template <class A>
  LANE_FN uint64_t find_ties(A result) const {
    uint64_t tie_mask = 0;
#pragma unroll 2
    for (int k = (count - 1 - thread_rank & -group_size) + thread_rank; k >= 0; k -= group_size) {
      const AlignedVector<T, N> vector = vectors[k];
      uint32_t bits = 0;
#pragma unroll
      for (int j = 0; j < N; ++j)
        bits |= (TieGradient{}.compute_weight(widen<A>(vector.at[j]), result) != 0) << j;
      tie_mask = tie_mask << N | bits;
    }
    return tie_mask;
  }
};

// Calls body(fragment) for each row of the tile. All threads of a warp iterate together.
template <class T, int N = 1, class Body>
LANE_FN void for_each_fragment(const RowTiling& t, T* tile, Body body) {
  if constexpr (N * sizeof(T) < 16) {
    if (t.vector_size > N) return for_each_fragment<T, 2 * N>(t, tile, body);
  }
  const uint32_t group_size = 1 << t.log2_group_size, rows = t.get_row_count();
#pragma unroll 1
  for (uint32_t k = threadIdx.x; (k & ~31u) >> t.log2_group_size < rows; k += kRowThreads) {
    const uint32_t row = k >> t.log2_group_size;
    const bool is_valid = row < rows;
    body(RowFragment<T, N>{reinterpret_cast<AlignedVector<T, N>*>(tile + row * t.length), row,
                           k & (group_size - 1), group_size, is_valid ? t.length / N : 0,
                           is_valid});
  }
}

template <class T>
LANE_FN T* get_shared_tile() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

template <class T, class Out>
struct ReduceArguments {
  RowTiling tiling;
  RowLoader<T> x;
  Out* out;
  uint16_t* tie_masks;  // null unless max or min needs a gradient
};

template <class Op, class T, class Out>
__global__ void __launch_bounds__(kRowThreads, kRowBlocksPerSm)
    reduce_rows_kernel(const __grid_constant__ ReduceArguments<T, Out> arguments) {
  using A = typename Op::template Accumulator<T>;
  const RowTiling& t = arguments.tiling;
  T* const tile = get_shared_tile<T>();
  arguments.x.template copy_async<true>(t.get_first_row() * t.length, t.get_row_count() * t.length,
                                        tile);
  wait_for_async_copies();
  Out* const out = arguments.out + t.get_first_row();
  for_each_fragment(t, tile, [&](const auto& fragment) {
    const A total = fragment.template reduce<Op, A>();
    if (fragment.is_valid && fragment.thread_rank == 0)
      out[fragment.row] = narrow<Out>(Op::finalize(total, t.length));
    if constexpr (!std::is_base_of_v<Sum, Op> && std::is_floating_point_v<A>) {
      if (!arguments.tie_masks || !fragment.is_valid) return;
      uint16_t* const words = arguments.tie_masks + ((t.get_first_row() << t.log2_group_size) +
                                                     fragment.get_thread_index()) *
                                                        t.tie_mask_words;
      uint64_t tie_mask = fragment.find_ties(total);
#pragma unroll 1
      for (uint32_t k = 0; k < t.tie_mask_words; ++k, tie_mask >>= 16) words[k] = tie_mask;
    }
  });
}

template <class GradientOp, class T>
struct GradientArguments {
  RowTiling tiling;
  RowLoader<T> grad_output;
  RowLoader<Half> tie_masks;
  T* dx;
  GradientOp gradient_op;
};

template <class GradientOp, class T>
__global__ void __launch_bounds__(kRowThreads, kRowBlocksPerSm)
    broadcast_gradient_kernel(const __grid_constant__ GradientArguments<GradientOp, T> arguments) {
  using A = Compute<T>;
  const RowTiling& t = arguments.tiling;
  const GradientOp& gradient_op = arguments.gradient_op;
  const uint32_t rows = t.get_row_count(), count = rows * t.length;
  T* const tile = get_shared_tile<T>();
  T* const grad_output = tile + t.block_rows * t.length;
  Half* const words = reinterpret_cast<Half*>(grad_output + t.block_rows);
  arguments.grad_output.copy_async(t.get_first_row(), rows, grad_output);
  if constexpr (GradientOp::kReadsRows) {
    const uint32_t per_row = t.tie_mask_words << t.log2_group_size;
    arguments.tie_masks.copy_async(t.get_first_row() * per_row, rows * per_row, words);
  }
  wait_for_async_copies();

  for_each_fragment(t, tile, [&]<int N>(const RowFragment<T, N>& fragment) {
    uint64_t tie_mask = 0;
    A weights = 0;
    if constexpr (GradientOp::kReadsRows) {
#pragma unroll 1
      for (uint32_t k = fragment.is_valid ? t.tie_mask_words : 0; k-- > 0;) {
        tie_mask = tie_mask << 16 | words[fragment.get_thread_index() * t.tie_mask_words + k].bits;
      }
      weights = all_reduce_in_group(__popcll(tie_mask), fragment.group_size, std::plus{});
    }
    if (!fragment.is_valid) return;
    const A row_gradient =
        gradient_op.compute_row_gradient(widen<A>(grad_output[fragment.row]), weights, t.length);
    const T tied = narrow<T>(row_gradient),
            other = GradientOp::kReadsRows ? narrow<T>(0 * row_gradient) : tied;
#pragma unroll 2
    for (uint32_t k = fragment.thread_rank; k < fragment.count;
         k += fragment.group_size, tie_mask >>= N) {
      AlignedVector<T, N> vector;
#pragma unroll
      for (int j = 0; j < N; ++j) vector.at[j] = tie_mask >> j & 1 ? tied : other;
      fragment.vectors[k] = vector;
    }
  });
  __syncthreads();

  constexpr int N = 16 / sizeof(T);
  T* const dx = arguments.dx + t.get_first_row() * t.length;
  for (uint32_t k = threadIdx.x; k < count / N; k += kRowThreads) {
    reinterpret_cast<uint4*>(dx)[k] = reinterpret_cast<const uint4*>(tile)[k];
  }
  if (const uint32_t k = count / N * N + threadIdx.x; k < count) dx[k] = tile[k];
}

// Max and min store a tie mask of about one word per thread, so that backward does not read x.
// Forward and backward must then use the same tiling.
inline RowTiling make_tie_mask_tiling(const Layout& layout, int element_bytes) {
  return RowTiling(layout, element_bytes, 2);
}

inline int64_t get_tie_mask_bytes(const Layout& layout, int element_bytes) {
  const RowTiling tiling = make_tie_mask_tiling(layout, element_bytes);
  return (tiling.rows << tiling.log2_group_size) * tiling.tie_mask_words * sizeof(uint16_t);
}

template <class Op, class T, class Out>
void reduce_rows(const Layout& layout, LaunchContext& context) {
  auto* const tie_masks = reinterpret_cast<uint16_t*>(layout.operands[kRowTies].data);
  const RowTiling tiling =
      tie_masks ? make_tie_mask_tiling(layout, sizeof(T)) : RowTiling(layout, sizeof(T), 0);
  launch(reduce_rows_kernel<Op, T, Out>, tiling.blocks, kRowThreads, tiling.tile_bytes, context,
         {tiling,
          {layout, kRowInput, OffsetCalculator::kAllAxes},
          reinterpret_cast<Out*>(layout.operands[kRowResult].data),
          tie_masks});
}

template <class GradientOp, class T>
void broadcast_gradient(const Layout& layout, GradientOp gradient_op, LaunchContext& context) {
  const RowTiling tiling = GradientOp::kReadsRows ? make_tie_mask_tiling(layout, sizeof(T))
                                                  : RowTiling(layout, sizeof(T), 1);
  uint32_t extra_row_bytes = sizeof(T);
  RowLoader<Half> tie_masks{};
  if constexpr (GradientOp::kReadsRows) {
    Layout flat;  // rank 0, so its operand is dense
    flat.operands[0] = {layout.operands[kRowTies].data, DType::F16};
    tie_masks = {flat, 0, OffsetCalculator::kAllAxes};
    extra_row_bytes += sizeof(uint16_t) * tiling.tie_mask_words << tiling.log2_group_size;
  }
  launch(broadcast_gradient_kernel<GradientOp, T>, tiling.blocks, kRowThreads,
         tiling.tile_bytes + tiling.block_rows * extra_row_bytes, context,
         {tiling,
          {layout, kRowGradOutput, OffsetCalculator::kNonReducedAxes},
          tie_masks,
          reinterpret_cast<T*>(layout.operands[kRowGradInput].data),
          gradient_op});
}

}  // namespace paddle_ops::cuda
