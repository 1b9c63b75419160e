// The finalize ops between a norm's passes. A is the compute type. The passes' values are indexed
// by sample (for a group norm or a sample_scale), then by group, then by channel in the group.
#pragma once

#include "core/partials.h"
#include "ops/norm.h"

namespace paddle_ops {

// Returns 0 for a finite value, and NaN otherwise.
LANE_FN double propagate_non_finite(double value) { return value - value; }

template <class A>
LANE_FN A load_or(Array array, int64_t index, A default_value) {
  return array.data ? load_element<A>(array, index) : default_value;
}

// The mean of each normalization group, followed by the biased variance of each.
template <class A>
struct GroupStatistics {
  A* data;
  int64_t group_count;

  LANE_FN A& mean(int64_t group) const { return data[group]; }
  LANE_FN A& variance(int64_t group) const { return data[group_count + group]; }
};

struct RunningStatistics {
  Array mean, variance;
  int64_t* num_batches_tracked;
  double momentum, bessel_correction;

  template <class A>
  LANE_FN void update(int64_t channel, double new_mean, double new_variance) const {
    // All loads precede the first store, so that their latencies overlap.
    const A old_mean = load_or<A>(mean, channel, 0),
            old_variance = load_or<A>(variance, channel, 0);
    if (num_batches_tracked && channel == 0) ++*num_batches_tracked;
    const double decay = 1 - momentum;
    if (mean.data) store_element<A>(mean, channel, decay * old_mean + momentum * new_mean);
    if (variance.data)
      store_element<A>(variance, channel,
                       decay * old_variance + momentum * bessel_correction * new_variance);
  }
};

// Computes each group's mean and variance from the partial states. For float32 states it sums
// powers of the distance from the first state's mean in float64, which is faster than Chan's merge.
// Float64 states have no spare precision for that, since the first one may hold only an outlier.
template <class A>
struct FinalizeStatistics {
  static constexpr bool kMerges = std::is_same_v<A, double>;
  using Accumulator =
      std::conditional_t<kMerges, Variance,
                         JointAccumulator<Reduced<SumAccumulator>, Reduced<SumAccumulator>>>;
  using State = Values<double, Accumulator::kWidth>;
  PartialStates<Variance, A> states;
  int64_t inputs_per_value;  // values of the pass in each group
  double group_numel;
  GroupStatistics<A> statistics;
  RunningStatistics running;
  Array cancelled_input_bias;  // omitted by the passes; requires one channel per group
  int64_t channels;

  LANE_FN double get_origin(int64_t group) const {
    return states.at(0, group * inputs_per_value).at[Variance::kPivot];
  }

  LANE_FN State load_state(int64_t group, int64_t partial_index, int64_t input_index) const {
    const auto state = states.at(partial_index, group * inputs_per_value + input_index);
    if constexpr (kMerges)
      return state;
    else
      return Variance::compute_power_sums(state, get_origin(group));
  }

  LANE_FN void write(int64_t group, const State& state) const {
    double mean, raw_variance;
    if constexpr (kMerges) {
      mean = state.at[Variance::kPivot] + state.at[Variance::kOffset];
      raw_variance = Variance::project(state);
    } else {
      const double offset = state.at[0] / group_numel;
      mean = get_origin(group) + offset, raw_variance = state.at[1] / group_numel - offset * offset;
    }
    const double input_bias =
        cancelled_input_bias.data ? load_element<A>(cancelled_input_bias, group % channels) : 0;
    // A non-finite input_bias does not cancel: the group's variance and outputs become NaN.
    const double variance =
        (raw_variance < 0 ? 0 : raw_variance) + propagate_non_finite(input_bias);
    running.update<A>(group, mean + input_bias, variance);
    statistics.mean(group) = mean, statistics.variance(group) = variance;
  }
};

// Copies input_bias, weight, bias and alpha into the rows of `target`, because they may be mutated
// before backward. A source with null data fills its row with 0.
template <class A>
struct SaveParameters {
  using Accumulator = SumAccumulator;
  static constexpr int kRows = 4;
  Array sources[kRows];
  A* target;
  int64_t channels;

  LANE_FN Values<double, 1> load_state(int64_t, int64_t, int64_t) const { return {}; }

  LANE_FN void write(int64_t channel, Values<double, 1>) const {
    A values[kRows];  // all loads precede the first store, so that their latencies overlap
    for (int row = 0; row < kRows; ++row) values[row] = load_or<A>(sources[row], channel, 0);
    for (int row = 0; row < kRows; ++row) target[row * channels + channel] = values[row];
  }
};

// Saves given statistics and the parameters. Its value count is the larger of the group count and
// the channel count. Null statistics are saved as mean 0 and variance 1.
template <class A>
struct SaveGivenValues {
  using Accumulator = SumAccumulator;
  Array mean, variance;
  Array cancelled_input_bias;  // as in FinalizeStatistics
  GroupStatistics<A> statistics;
  SaveParameters<A> parameters;

  LANE_FN Values<double, 1> load_state(int64_t, int64_t, int64_t) const { return {}; }

  LANE_FN void write(int64_t index, Values<double, 1> state) const {
    const int64_t group = index < statistics.group_count ? index : 0;
    const A given_mean = load_or<A>(mean, group, 0);
    A given_variance = load_or<A>(variance, group, 1);
    if (cancelled_input_bias.data)
      given_variance +=
          propagate_non_finite(load_element<A>(cancelled_input_bias, group % parameters.channels));
    if (index < parameters.channels) parameters.write(index, state);
    if (index == group)
      statistics.mean(group) = given_mean, statistics.variance(group) = given_variance;
  }
};

// The base of the finalize ops that follow NormBackwardReduce.
template <class A>
struct GradientSums {
  using Accumulator = NormBackwardReduce<false>::Reduction;
  enum { kBias, kWeight, kAlpha };  // the gradient that each sum becomes
  using Sums = Values<double, 3>;

  PartialStates<Accumulator, A> states;
  GroupStatistics<A> statistics;  // null data: no normalization
  Array weight, sample_scale;
  bool per_sample;
  int64_t groups, channels_per_group;
  double eps, group_numel;
  A* grad_coefficients;  // two per group; null to skip writing them

  LANE_FN double load_weight(int64_t channel) const { return load_or<A>(weight, channel, 1); }

  LANE_FN double load_scale(int64_t sample) const { return load_or<A>(sample_scale, sample, 1); }

  LANE_FN double get_inverse_std(int64_t group) const {
    return statistics.data ? 1 / std::sqrt(statistics.variance(group) + static_cast<A>(eps)) : 1;
  }

  // `sum` is the sum of weight * dz, and `moment` the sum of weight * dz * standardized value.
  LANE_FN void write_grad_coefficients(int64_t group, double sum, double moment) const {
    const double inverse_std = get_inverse_std(group), factor = -inverse_std / group_numel;
    grad_coefficients[group] = factor * sum;
    grad_coefficients[statistics.group_count + group] = factor * inverse_std * moment;
  }
};

// Sums each channel's gradients over the samples. In a batch norm each channel is a group, so this
// also writes the gradient coefficients.
template <class A>
struct ChannelGradients : GradientSums<A> {
  using typename GradientSums<A>::Sums;
  Array grad_bias, grad_weight, grad_alpha, grad_input_bias;
  bool cancels_input_bias;

  LANE_FN Sums load_state(int64_t channel, int64_t partial_index, int64_t sample) const {
    const int64_t group_in_sample =
        this->channels_per_group == 1 ? channel : channel / this->channels_per_group;
    Sums sums =
        this->states.at(partial_index, sample * this->groups * this->channels_per_group + channel);
    const int64_t group = (this->per_sample ? sample * this->groups : 0) + group_in_sample;
    const double scale = this->load_scale(sample);
    sums.at[this->kBias] *= scale, sums.at[this->kWeight] *= scale * this->get_inverse_std(group);
    return sums;
  }

  LANE_FN void write(int64_t channel, const Sums& sums) const {
    const double weight = this->load_weight(channel), sum = sums.at[this->kBias];
    if (grad_bias.data) store_element<A>(grad_bias, channel, sum);
    if (grad_weight.data) store_element<A>(grad_weight, channel, sums.at[this->kWeight]);
    if (grad_alpha.data) store_element<A>(grad_alpha, channel, sums.at[this->kAlpha]);
    // input_bias's gradient is the sum of dx, which cancels only if every term is finite.
    if (grad_input_bias.data)
      store_element<A>(grad_input_bias, channel,
                       cancels_input_bias
                           ? propagate_non_finite(weight * (sum + sums.at[this->kWeight]))
                           : weight * this->get_inverse_std(channel) * sum);
    if (this->grad_coefficients)
      this->write_grad_coefficients(channel, weight * sum, weight * sums.at[this->kWeight]);
  }
};

// Computes a group norm's gradient coefficients, by summing over each group's channels.
template <class A>
struct GroupGradCoefficients : GradientSums<A> {
  using typename GradientSums<A>::Sums;

  LANE_FN Sums load_state(int64_t group, int64_t partial_index, int64_t input_index) const {
    const Sums sums =
        this->states.at(partial_index, group * this->channels_per_group + input_index);
    const double weight =
        this->load_scale(group / this->groups) *
        this->load_weight(group % this->groups * this->channels_per_group + input_index);
    return {weight * sums.at[this->kBias], weight * sums.at[this->kWeight]};
  }

  LANE_FN void write(int64_t group, const Sums& sums) const {
    this->write_grad_coefficients(group, sums.at[this->kBias],
                                  sums.at[this->kWeight] * this->get_inverse_std(group));
  }
};

// Writes two of NormBackwardReduce's sums for each group of one channel. Null data skips one.
template <class A>
struct GroupSums {
  using Accumulator = NormBackwardReduce<false>::Reduction;
  PartialStates<Accumulator, A> states;
  double group_numel;
  Array mean_of_dz, sum_of_products;

  LANE_FN auto load_state(int64_t group, int64_t partial_index, int64_t) const {
    return states.at(partial_index, group);
  }

  LANE_FN void write(int64_t group, const Values<double, 3>& sums) const {
    if (mean_of_dz.data) store_element<A>(mean_of_dz, group, sums.at[0] / group_numel);
    if (sum_of_products.data) store_element<A>(sum_of_products, group, sums.at[1]);
  }
};

// Sums NormBackwardApply's two reduced outputs over the samples, for each channel.
template <class A>
struct InputBiasGradients {
  using Accumulator = NormBackwardApply<false>::Reduction;
  PartialStates<Accumulator, A> states;
  int64_t channels;
  Array grad_input_bias, grad_alpha;

  LANE_FN auto load_state(int64_t channel, int64_t partial_index, int64_t sample) const {
    return states.at(partial_index, sample * channels + channel);
  }

  LANE_FN void write(int64_t channel, const Values<double, 2>& sums) const {
    if (grad_input_bias.data) store_element<A>(grad_input_bias, channel, sums.at[0]);
    if (grad_alpha.data) store_element<A>(grad_alpha, channel, sums.at[1]);
  }
};

}  // namespace paddle_ops
