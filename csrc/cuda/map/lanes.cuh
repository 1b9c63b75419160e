// A thread's registers, with each lane's inputs and state, and the processing of one pack.
#pragma once

#include "cuda/map/arguments.cuh"

namespace paddle_ops::cuda {

template <class K>
struct Lanes {
  using P = typename K::P;
  using A = typename K::Number;
  using R = typename P::Reduction;
  static constexpr int N = K::kLanes, kIn = P::kInputs, kOut = P::kOutputs;

  const MapArguments<P>& arguments;
  A inputs[N][kIn];  // broadcast inputs persist across packs
  typename R::template State<A> states[N];
  A full_pack_count = 0;  // processed so far

  explicit LANE_FN Lanes(const MapArguments<P>& arguments) : arguments(arguments) {
#pragma unroll
    for (int j = 0; j < N; ++j) states[j] = R::template identity<A>();
  }

  LANE_FN void set_input(int slot, const A (&values)[N]) {
#pragma unroll
    for (int j = 0; j < N; ++j) inputs[j][slot] = values[j];
  }

  template <class Packs>
  LANE_FN void decode(Packs& packs, int u) {
    K::template for_each_input<false>([&](auto k, auto) {
      A values[N];
      packs.template get<k>()[u].decode(arguments.operands[k], values);
      set_input(k, values);
    });
  }

  // Uses the most recently decoded inputs.
  LANE_FN void process_full_pack(uint32_t first) {
    process<true>({first, 1, K::PerElementPack::kFull}, [&](int) { return full_pack_count; });
    full_pack_count += 1;
  }

  LANE_FN void process_edge_packs(const ThreadMap<N>& thread_map, uint32_t row) {
    auto term_count = generate<N>([&](auto) { return full_pack_count; });
    thread_map.for_each_edge_pack(arguments.tiling, row, [&](PackIndex index) {
      typename K::template Loads<typename K::PerElementPack::Gathered, 1> edge;
      K::template for_each_input<false>(
          [&](auto k, auto) { edge.template get<k>()[0].load(arguments.operands[k], index); });
      decode(edge, 0);
      process<false>(index, [&](int j) { return term_count.at[j]++; });
    });
  }

 private:
  // Applies the pass, then stores or reduces each output. term_count(j) counts lane j's earlier
  // terms.
  template <bool IsFull, class TermCount>
  LANE_FN void process(PackIndex index, TermCount term_count) {
    A outputs[kOut][N];
    const auto apply_lanes = [&](auto policy) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const auto results = apply_pass(arguments.pass, policy, inputs[j]);
        static_for<kOut>([&](auto k) { outputs[k][j] = results.at[k]; });
        if (index.valid >> j & 1) states[j] = R::reduce(states[j], results, term_count(j));
      }
    };
    if constexpr (P::kVariantCount > 1 && IsFull && sizeof(A) == 4) {
      with_variant<0>(apply_lanes);
    } else {
      can_use_fast_path() ? apply_lanes(MathPolicy<K::kBytes == 2, true>{})
                          : apply_lanes(MathPolicy<K::kBytes == 2, false>{});
    }
    static_for<kOut>([&](auto k) {
      if constexpr (!has_bit(P::kReducedSlots, kIn + k))
        K::template PackFor<kIn + k>::template store<IsFull>(arguments.operands[kIn + k], index,
                                                             outputs[k]);
    });
  }

  // One branch for a pack lets the lanes' instructions interleave.
  template <int Variant, class Body>
  LANE_FN void with_variant(Body body) const {
    if constexpr (Variant + 1 < P::kVariantCount) {
      if (arguments.pass.get_variant() != Variant) return with_variant<Variant + 1>(body);
    }
    body(MathPolicy<K::kBytes == 2, false, Variant>{});
  }

  LANE_FN bool can_use_fast_path() const {
    bool is_fast_path_input = P::kHasFastPath;
    if constexpr (P::kHasFastPath) {
#pragma unroll
      for (int j = 0; j < N; ++j) is_fast_path_input &= are_fast_path_inputs<P>(inputs[j]);
    }
    return is_fast_path_input;
  }
};

}  // namespace paddle_ops::cuda
