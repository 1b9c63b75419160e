// The finalize ops on either side of a synchronized batch norm's all-gather. A *payload* is a
// rank's means, inverse standard deviations and element count, as torch.nn.SyncBatchNorm sends
// them.
#pragma once

#include "ops/norm_finalize.h"

namespace paddle_ops {

template <class A>
struct RankStatistics {
  using Accumulator = SumAccumulator;
  GroupStatistics<A> local;  // without input_bias
  Array input_bias;
  double eps;

  LANE_FN Values<double, 1> load_state(int64_t, int64_t, int64_t) const { return {}; }

  LANE_FN A get_biased_mean(int64_t channel) const {
    return local.mean(channel) + load_or<A>(input_bias, channel, 0);
  }
};

template <class A>
struct WritePayload : RankStatistics<A> {
  A* payload;
  int64_t element_count;

  LANE_FN void write(int64_t channel, Values<double, 1>) const {
    const int64_t channels = this->local.group_count;
    payload[channel] = this->get_biased_mean(channel);
    payload[channels + channel] = 1 / std::sqrt(this->local.variance(channel) + this->eps);
    if (channel == 0) payload[2 * channels] = element_count;
  }
};

// Merges the payloads in rank order, so that every rank gets the same running statistics.
template <class A>
struct MergePayloads : RankStatistics<A> {
  const A* payloads;
  int64_t rank_count;
  Array weight;
  RunningStatistics running;
  const int64_t* batch_count;  // if given, the momentum is its reciprocal
  // The results: the merged statistics, without input_bias. Backward multiplies the gradients of
  // bias and weight by `payload_scales` before its all-reduce, and by `coefficient_scales` after.
  A *mean, *variance, *payload_scales, *coefficient_scales;

  LANE_FN void write(int64_t channel, Values<double, 1>) const {
    const int64_t channels = this->local.group_count;
    const auto for_each_rank = [&](auto body) INLINED {
      for (int64_t rank = 0; rank < rank_count; ++rank) {
        const A* const payload = payloads + rank * (2 * channels + 1);
        const double count = payload[2 * channels];
        if (count > 0) body(count, double{payload[channel]}, double{payload[channels + channel]});
      }
    };
    double total = 0, sum = 0, squares = 0;
    for_each_rank([&](double count, double mean, double) { total += count, sum += count * mean; });
    const double merged_mean = sum / std::fmax(total, 1.0);
    for_each_rank([&](double count, double mean, double inverse_std) {
      const double offset = mean - merged_mean;
      squares += count * (1 / (inverse_std * inverse_std) - this->eps + offset * offset);
    });
    RunningStatistics update = running;
    if (batch_count) update.momentum = 1.0 / *batch_count;
    update.template update<A>(channel, merged_mean, squares / (total - 1));

    // Subtracting input_bias itself would not undo the rounding of the payload's mean.
    mean[channel] = merged_mean - this->get_biased_mean(channel) + this->local.mean(channel);
    variance[channel] = squares / total;
    const double padded = variance[channel] + static_cast<A>(this->eps),
                 deviation = std::sqrt(padded);
    const double scale = -load_or<A>(weight, channel, 1) / (deviation * total);
    payload_scales[channel] = 1, payload_scales[channels + channel] = deviation;
    coefficient_scales[channel] = scale, coefficient_scales[channels + channel] = scale / padded;
  }
};

}  // namespace paddle_ops
