#include "bindings/backend.h"
// The backend's declarations must come first.
#include "ops/sync_norm.h"
#include "tensors/norm_call.h"

namespace paddle_ops {
namespace {

// `statistics` has a row of means and a row of biased variances.
class SyncNormCall : public NormCall {
 public:
  SyncNormCall(const Tensor& statistics, const OptionalTensor& input_bias, double eps)
      : NormCall(statistics, 0),
        input_bias_(get_channel_values("input_bias", input_bias)),
        eps_(eps) {
    check_matrix("statistics", statistics, channels);
    PADDLE_OPS_CHECK(x.sizes[0] == 2, "statistics has shape ", x.sizes, "; expected 2 rows");
  }

  void check_matrix(const char* name, const Tensor& tensor, int64_t column_count) const {
    context.check_same_device(tensor);
    const Argument matrix(tensor);
    PADDLE_OPS_CHECK(matrix.rank() == 2 && matrix.sizes[1] == column_count &&
                         tensor.is_contiguous() && matrix.dtype == compute_dtype,
                     name, " has ", &matrix, "; expected a contiguous matrix of ", column_count,
                     " columns and dtype ", compute_dtype);
  }

  template <class A>
  RankStatistics<A> describe_rank() const {
    return {{reinterpret_cast<A*>(x.data()), channels}, input_bias_, eps_};
  }

 private:
  const Array input_bias_;
  const double eps_;
};

template <class A>
A* get_data(const Tensor& tensor) {
  return static_cast<A*>(tensor.data_ptr());
}

Tensor sync_norm_payload(Tensor statistics, OptionalTensor input_bias, double eps,
                         int64_t element_count) {
  const SyncNormCall call(statistics, input_bias, eps);
  const Tensor payload = call.empty_vector(2 * call.channels + 1, call.compute_dtype);
  if (!call.context.has_memory()) return payload;
  with_compute_type(call.compute_dtype, [&]<class A>(A) {
    const WritePayload<A> op{call.describe_rank<A>(), get_data<A>(payload), element_count};
    backend::finalize(op, {call.channels, 1}, call.context);
  });
  return payload;
}

// Updates the running statistics, and returns the results of MergePayloads.
std::tuple<Tensor, Tensor, Tensor, Tensor> sync_norm_merge(
    Tensor statistics, OptionalTensor input_bias, double eps, Tensor payloads,
    OptionalTensor weight, OptionalTensor running_mean, OptionalTensor running_var,
    OptionalTensor batch_count, double momentum) {
  const SyncNormCall call(statistics, input_bias, eps);
  call.check_matrix("payloads", payloads, 2 * call.channels + 1);
  const Array weight_values = call.get_channel_values("weight", weight);
  const RunningStatistics running{call.get_mutable_channel_values("running_mean", running_mean),
                                  call.get_mutable_channel_values("running_var", running_var),
                                  nullptr, momentum, /*bessel_correction=*/1};
  const int64_t* const count = call.get_counter(batch_count);
  const auto allocate = [&](int64_t rows) {
    return call.empty_vector(rows * call.channels, call.compute_dtype);
  };
  const Tensor mean = allocate(1), variance = allocate(1), before = allocate(2),
               after = allocate(2);
  if (!call.context.has_memory()) return {mean, variance, before, after};
  with_compute_type(call.compute_dtype, [&]<class A>(A) {
    const MergePayloads<A> op{call.describe_rank<A>(),
                              reinterpret_cast<A*>(Argument(payloads).data()),
                              payloads.size(0),
                              weight_values,
                              running,
                              count,
                              get_data<A>(mean),
                              get_data<A>(variance),
                              get_data<A>(before),
                              get_data<A>(after)};
    backend::finalize(op, {call.channels, 1}, call.context);
  });
  return {mean, variance, before, after};
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("sync_norm_payload", TORCH_BOX(&sync_norm_payload));
  m.impl("sync_norm_merge", TORCH_BOX(&sync_norm_merge));
}

}  // namespace paddle_ops
