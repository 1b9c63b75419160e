// A batch norm in evaluation mode with its PReLU or ReLU, which a depthwise convolution applies to
// the values that it loads or stores.
#pragma once

#include "convolution/channels.h"
#include "ops/norm.h"

namespace paddle_ops::convolution {

// The default value is the identity.
struct FusedNorm {
  enum { kInputBias, kAlpha, kMean, kVariance, kWeight, kBias, kVectorCount };
  Array vectors[kVectorCount];
  double defaults[kVectorCount] = {0, 1, 0, 1, 1, -0.0f};  // for a vector with null data
  Normalize<false> pass{};
};

// One channel's parameters. The CPU's passes take only SIMD vectors, so it fills all lanes.
template <class A>
struct ChannelNorm {
#ifdef __CUDACC__
  using V = A;
  static LANE_FN A get_first_lane(V value) { return value; }
#else
  using V = Vector<A>;
  static LANE_FN A get_first_lane(V value) { return value[0]; }
#endif
  V values[FusedNorm::kVectorCount];

  // Its parameters lie `stride` elements apart.
  LANE_FN void load(const FusedNorm& norm, const A* parameters, int stride) {
    UNROLLED for (int k = 0; k < FusedNorm::kVectorCount; ++k) {
      values[k] = splat<V>(norm.vectors[k].data ? parameters[k * stride] : A(norm.defaults[k]));
    }
    V sample_scale = splat<V>(1);
    norm.pass.prepare(values[0], values[1], values[2], values[3], values[4], values[5],
                      sample_scale);
  }

  LANE_FN A apply(const FusedNorm& norm, A x) const {
    const auto result = norm.pass.apply(MathPolicy<false, false, 0>{}, splat<V>(x), values[0],
                                        values[1], values[2], values[3], values[4], values[5], V{});
    return get_first_lane(result.at[0]);
  }
};

}  // namespace paddle_ops::convolution
