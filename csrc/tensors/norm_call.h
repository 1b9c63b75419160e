// One call of a norm: checks the arguments, allocates, and builds each pass's layout. x is viewed
// as [samples][groups][channels in a group][spatial axes]; in a batch norm each channel is a group.
#pragma once

#include "core/pattern.h"
#include "tensors/broadcast.h"

namespace paddle_ops {

// The per-channel inputs. An absent one has null data.
struct NormParameters {
  static constexpr int kCount = 4;
  Array input_bias, weight, bias, alpha;
};

// The sections of forward's `saved` vector, in memory order. It has the compute dtype.
struct SavedValues {
  Array mean, variance;  // a value for each normalization group
  NormParameters parameters;
};

class NormCall {
 public:
  // `groups` is 0 for a batch norm.
  NormCall(const Tensor& x, int64_t groups, const OptionalTensor& sample_scale = {});

  DeviceContext context;
  const Argument x;
  const DType compute_dtype;
  const bool per_sample, has_sample_scale;
  const int64_t channels, groups, channels_per_group;
  const int64_t samples;  // that have their own sums: 1 for a batch norm without sample_scale
  Array sample_scale;

  int64_t get_total_group_count() const { return per_sample ? samples * groups : groups; }
  int64_t get_group_numel() const { return x.numel / get_total_group_count(); }

  // These check a vector with a value for each channel, or a single value if `may_be_single`.
  // `name` is for error messages.
  Array get_channel_values(const char* name, const OptionalTensor& tensor,
                           bool may_be_single = false) const;
  Array get_mutable_channel_values(const char* name, const OptionalTensor& tensor,
                                   bool may_be_single = false) const;

  // Checks a vector with a value for each normalization group.
  Array get_group_values(const char* name, const Tensor& tensor) const;

  // Checks num_batches_tracked, and returns its address or null.
  int64_t* get_counter(const OptionalTensor& tensor) const;

  Tensor empty_saved_values() const;
  SavedValues split_saved_values(const OptionalTensor& saved) const;

  Tensor empty_like_x(const char* name, DType dtype) const;
  Tensor empty_vector(int64_t size, DType dtype) const;

 private:
  friend class NormLayoutBuilder;

  enum class AxisKind { kSample, kGroup, kChannelInGroup, kReduced };
  struct AxisInfo {
    AxisKind kind;
    int64_t axis, size;  // `axis` is an axis of x
  };

  void check_dtype(const char* name, DType dtype) const;
  void check_operand(const char* name, const Argument& argument) const;
  int64_t get_saved_size() const {
    return 2 * get_total_group_count() + NormParameters::kCount * channels;
  }

  const Broadcast shape_;
  std::vector<AxisInfo> axes_;  // one for each axis of a layout
};

// Binds a pass's operands to consecutive slots.
class NormLayoutBuilder {
 public:
  explicit NormLayoutBuilder(const NormCall& call);

  NormLayoutBuilder& add_input(const char* name, const Tensor& tensor);
  NormLayoutBuilder& add_output(const OptionalTensor& tensor);

  // These bind the constant `default_value` if values.data is null.
  NormLayoutBuilder& add_per_channel(Array values, double default_value);
  NormLayoutBuilder& add_per_group(Array values, double default_value);
  NormLayoutBuilder& add_per_sample(Array values, double default_value);

  Layout& get_layout() { return layout_; }

  // These give reduced outputs a value for each group, or for each channel in each group.
  Layout& reduce_by_group();
  Layout& reduce_by_channel();

 private:
  using AxisKind = NormCall::AxisKind;
  using AxisInfo = NormCall::AxisInfo;

  NormLayoutBuilder& bind_full_size(const char* name, const Argument& argument, char* data);
  NormLayoutBuilder& bind_broadcast(Array values, double default_value, int64_t sample_step,
                                    int64_t group_step, int64_t channel_step);

  const NormCall& call_;
  Layout layout_;
  int slot_ = 0;
};

}  // namespace paddle_ops
