// The innermost loops, which are instantiated for each pass. T is the type of the loads and stores.
#pragma once

#include "cpu/map/states.h"
#include "cpu/map/tiling.h"

namespace paddle_ops::cpu {

// Local copies of a pass and its slots, which the compiler can prove that no store aliases.
template <class P, class T>
class Cursor {
  static constexpr int kIn = P::kInputs, kSlots = P::kInputs + P::kOutputs;

 public:
  using A = Compute<T>;
  using V = Vector<A>;

  LANE_FN Cursor(const void* pass, const Slot* slots)
      : pass_(*static_cast<const P*>(pass)), slots_(slots) {
    static_for<kSlots>([&](auto k) INLINED {
      data_[k] = slots[k].data, prefetch_offsets_[k] = slots[k].prefetch_offset;
    });
  }

  LANE_FN void next_run() {
    static_for<kSlots>([&](auto k)
                           INLINED { data_[k] = static_cast<char*>(data_[k]) + slots_[k].step; });
  }

  // Sets each broadcast input to read(its array).
  template <class Read>
  LANE_FN void load_broadcast_inputs(Read read) {
    static_for<kIn>([&](auto k) INLINED {
      if constexpr (has_bit(P::kBroadcastSlots, k)) in_[k] = read(static_cast<const A*>(data_[k]));
    });
  }

  // Loads a vector of each full-size input, applies the pass, and stores the full-size outputs.
  template <bool PrefetchesOutputs>
  LANE_FN Values<V, P::kOutputs> apply(int64_t at, int lanes) {
    static_for<kIn>([&](auto k) INLINED {
      if constexpr (!has_bit(P::kBroadcastSlots, k)) {
        __builtin_prefetch(get_address(k, at + prefetch_offsets_[k]));
        in_[k] = load<V>(get_address(k, at), lanes);
      }
    });
    const auto out = evaluate();
    static_for<P::kOutputs>([&](auto k) INLINED {
      if constexpr (!has_bit(P::kReducedSlots, kIn + k)) {
        if (P::kOutputs > 1 && !data_[kIn + k]) return;
        if (PrefetchesOutputs)
          __builtin_prefetch(get_address(kIn + k, at + prefetch_offsets_[kIn + k]), 1);
        store(get_address(kIn + k, at), out.at[k], lanes);
      }
    });
    return out;
  }

 private:
  LANE_FN T* get_address(int slot, int64_t at) const { return static_cast<T*>(data_[slot]) + at; }

  LANE_FN Values<V, P::kOutputs> evaluate() const {
    if constexpr (P::kHasFastPath) {
      if (all(are_fast_path_inputs<P>(in_)))
        return apply_pass(pass_, MathPolicy<sizeof(T) == 2, true>{}, in_);
    }
    return apply_pass(pass_, MathPolicy<sizeof(T) == 2, false>{}, in_);
  }

  const P pass_;
  const Slot* const slots_;
  void* data_[kSlots];
  int64_t prefetch_offsets_[kSlots];
  V in_[kIn];
};

// Returns the state of each lane.
template <class P, class T>
LANE_FN auto run_segment(Cursor<P, T>& cursor, int64_t length) {
  using R = typename P::Reduction;
  using V = Vector<Compute<T>>;
  constexpr int kStateCount = get_independent_state_count(R::kWidth),
                kStep = kStateCount * kLanes<V>;
  auto states = generate<kStateCount>([](auto) INLINED { return R::template identity<V>(); });
  Compute<T> term_count = 0;
  int64_t done = 0;
  for (; kStateCount > 1 && done + kStep <= length; done += kStep, ++term_count) {
    static_for<kStateCount>([&](auto k) INLINED {
      const auto out = cursor.template apply<false>(done + k * kLanes<V>, kLanes<V>);
      states.at[k] = R::reduce(states.at[k], out, term_count);
    });
  }
  auto state = states.at[0];
  for_each_vector<V>(length - done, [&](int64_t at, int lanes) INLINED {
    const auto out = cursor.template apply<false>(done + at, lanes);
    if constexpr (R::kWidth > 0)
      state = blend_lanes(lanes, R::reduce(state, out, term_count++), state);
  });
  if (done)
    static_for<kStateCount - 1>([&](auto k)
                                    INLINED { state = R::combine(state, states.at[k + 1]); });
  return state;
}

template <class P, class T>
void run_segments(const void* pass, const Slot* slots, const StateSlot& states, int64_t runs,
                  int64_t length, RowBlock) {
  using R = typename P::Reduction;
  using A = Compute<T>;
  using V = Vector<A>;
  Cursor<P, T> cursor(pass, slots);
  for (int64_t run = 0;; cursor.next_run()) {
    cursor.load_broadcast_inputs([](const A* value) INLINED { return splat<V>(*value); });
    const auto state = run_segment(cursor, length);
    if constexpr (R::kWidth > 0) {
      if (states.data) {
        double* const total =
            reinterpret_cast<double*>(static_cast<char*>(states.data) + run * states.step);
        const auto before = read_planes<double, R::kWidth>(total, states.plane_stride);
        write_planes(total, states.plane_stride, R::combine(before, combine_lanes<R>(state)));
      }
    }
    if (++run == runs) return;
  }
}

// A vector of columns keeps its broadcast values and states in registers for a whole row block.
template <class P, class T, bool IsRowBlock>
void run_columns(const void* pass, const Slot* slots, const StateSlot& state_slot, int64_t runs,
                 int64_t length, RowBlock row_block) {
  using R = typename P::Reduction;
  using A = Compute<T>;
  using V = Vector<A>;
  Cursor<P, T> cursor(pass, slots);
  A* states = static_cast<A*>(state_slot.data);
  const int64_t plane_stride = state_slot.plane_stride;
  const A initial_term_count = state_slot.term_count;
  for (;; cursor.next_run()) {
    for_each_vector<V>(length, [&](int64_t at, int lanes) INLINED {
      cursor.load_broadcast_inputs([&](const A* values)
                                       INLINED { return load<V>(values + at, lanes); });
      auto state = R::template identity<V>();
      if constexpr (IsRowBlock) {
        if (states) state = load_states<R, V>(states + at, plane_stride, lanes);
      }
      A term_count = initial_term_count;
      int64_t row = 0;
      do {
        // Prefetches the outputs, because the state stores would stall behind a cache miss.
        const auto out = cursor.template apply<(R::kWidth > 0)>(at + row * row_block.pitch, lanes);
        if constexpr (!IsRowBlock && R::kWidth > 0) {  // a single row is faster in this order
          if (!states) return;
          state = load_states<R, V>(states + at, plane_stride, lanes);
        }
        state = R::reduce(state, out, term_count++);
      } while (IsRowBlock && ++row < row_block.rows);
      if (R::kWidth > 0 && states) store_states(states + at, plane_stride, state, lanes);
    });
    if (--runs == 0) return;
    if (states) states += state_slot.step / sizeof(A);
  }
}

template <class P, class A>
void prepare_arrays(const void* pass, A* const* broadcast, int64_t count) {
  using V = Vector<A>;
  const auto for_each_broadcast_input = [&](auto body) INLINED {
    static_for<P::kInputs>([&](auto k) INLINED {
      if constexpr (has_bit(P::kBroadcastSlots, k))
        body(k, broadcast[std::popcount(P::kBroadcastSlots & ((1u << k) - 1))]);
    });
  };
  for_each_vector<V>(count, [&](int64_t at, int lanes) INLINED {
    V in[P::kInputs];
    for_each_broadcast_input([&](int k, A* values)
                                 INLINED { in[k] = load<V>(values + at, lanes); });
    prepare_broadcast_inputs(*static_cast<const P*>(pass), in);
    for_each_broadcast_input([&](int k, A* values) INLINED { store(values + at, in[k], lanes); });
  });
}

}  // namespace paddle_ops::cpu
