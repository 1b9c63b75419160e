#include "bindings/convolution.h"
// The backend's declarations must come first.
#include "resampling/resample.h"

namespace paddle_ops {
namespace {

using namespace resampling;

constexpr int64_t kMaxTableSize = 1 << 24;  // float32 holds each index below it

class ResampleBinding {
 public:
  // `tables` has a [result size, 2 + taps] matrix for each spatial axis.
  ResampleBinding(const Tensor& source_tensor, const std::vector<Tensor>& tables,
                  bool is_channels_last)
      : context_(source_tensor), source_(source_tensor) {
    const int64_t rank = source_.rank() - 2;
    PADDLE_OPS_CHECK(
        is_float(source_tensor) && rank >= 1 && rank <= 3 && std::ssize(tables) == rank,
        "source has ", &source_,
        "; expected a float dtype, rank 3 to 5, and one of `tables` for each spatial axis");
    check_block_sizes("source", source_.sizes);
    arguments_.is_channels_last = is_channels_last;
    arguments_.sample_count = source_.sizes[0], arguments_.channel_count = source_.sizes[1];
    std::ranges::fill(arguments_.result_sizes, 1);
    sizes_ = {source_.sizes[0], source_.sizes[1]};
    for (int64_t d = 0; d < rank; ++d) {
      context_.check_same_device(tables[d]);
      const Argument table(tables[d]);
      PADDLE_OPS_CHECK(table.rank() == 2 && table.sizes[1] > 2 && table.numel < kMaxTableSize &&
                           tables[d].is_contiguous() &&
                           table.dtype == get_compute_dtype(source_.dtype),
                       "a table has ", &table,
                       "; expected a small contiguous matrix of 3 or more "
                       "columns, in the compute type of ",
                       source_.dtype);
      arguments_.tables[3 - rank + d] = {table.data(), static_cast<int>(table.sizes[1]),
                                         static_cast<int>(source_.sizes[2 + d])};
      sizes_.push_back(arguments_.result_sizes[3 - rank + d] = table.sizes[0]);
    }
    check_block_sizes("the result", sizes_);
  }

  Tensor empty_result(DType dtype) const {
    return empty_in_format(context_, sizes_, dtype, arguments_.is_channels_last);
  }

  // A result in another dtype is a half type for a float32 source, or the reverse.
  template <Mode Kind>
  void run(const Tensor& result, const OptionalTensor& codes = {}) {
    const DType dtype = get_dtype(result);
    const bool converts = dtype != source_.dtype;
    PADDLE_OPS_CHECK(!converts || (get_compute_dtype(dtype) == get_compute_dtype(source_.dtype) &&
                                   (dtype == DType::F32 || source_.dtype == DType::F32)),
                     "dtype is ", dtype, "; expected ", source_.dtype,
                     " or a cast to or from float32");
    with_convolution_type(source_.dtype == DType::F32 ? dtype : source_.dtype, [&]<class T>(T) {
      if (!context_.has_memory()) return;
      arguments_.source = describe_tensor(context_, *source_.tensor);
      arguments_.result = describe_tensor(context_, result);
      arguments_.codes = describe_tensor(context_, codes);
      if constexpr (Kind == Mode::kWeightedSum && sizeof(T) == 2) {
        if (converts)
          return dtype == DType::F32 ? launch<T, float, Kind>() : launch<float, T, Kind>();
      }
      launch<T, T, Kind>();
    });
  }

 private:
  template <class Source, class Result, Mode Kind, bool IsVector = true>
  void launch() const {
    using Program = Resample<Source, Result, Kind, IsVector>;
    if constexpr (IsVector) {
      constexpr int kWidth = Program::kWidth;
      const bool fits = arguments_.is_channels_last && arguments_.channel_count % kWidth == 0 &&
                        arguments_.source.can_vectorize(kWidth, sizeof(Source)) &&
                        arguments_.codes.can_vectorize(kWidth, 1);
      if (!fits) return launch<Source, Result, Kind, false>();
    }
    const Program program(arguments_);
    backend::run_blocks(program, ceil_div(int64_t{program.item_count}, int64_t{Program::kThreads}),
                        context_);
  }

  const DeviceContext context_;
  const Argument source_;
  ResampleArguments arguments_{};
  std::vector<int64_t> sizes_;
};

Tensor resample(Tensor source, std::vector<Tensor> tables, bool is_channels_last, int64_t dtype) {
  ResampleBinding binding(source, tables, is_channels_last);
  const Tensor result = binding.empty_result(dtype_from_code(dtype));
  binding.run<Mode::kWeightedSum>(result);
  return result;
}

// With `saves_codes`, the second result has a byte for each maximum, for max_pool_backward.
std::tuple<Tensor, OptionalTensor> max_pool_forward(Tensor source, std::vector<Tensor> tables,
                                                    bool is_channels_last, bool saves_codes) {
  ResampleBinding binding(source, tables, is_channels_last);
  const Tensor result = binding.empty_result(get_dtype(source));
  OptionalTensor codes;
  if (saves_codes) codes = binding.empty_result(DType::Bit);
  binding.run<Mode::kMax>(result, codes);
  return {result, codes};
}

// `source` is grad_output, and `tables` are the transposes of forward's.
Tensor max_pool_backward(Tensor source, std::vector<Tensor> tables, bool is_channels_last,
                         Tensor codes) {
  ResampleBinding binding(source, tables, is_channels_last);
  const Argument positions(codes);
  PADDLE_OPS_CHECK(
      positions.dtype == DType::Bit && std::ranges::equal(positions.sizes, Argument(source).sizes),
      "codes has ", &positions, "; expected uint8, and the shape of source");
  const Tensor result = binding.empty_result(get_dtype(source));
  binding.run<Mode::kMaxGradient>(result, codes);
  return result;
}

}  // namespace

PADDLE_OPS_KERNELS(m) {
  m.impl("resample", TORCH_BOX(&resample));
  m.impl("max_pool_forward", TORCH_BOX(&max_pool_forward));
  m.impl("max_pool_backward", TORCH_BOX(&max_pool_backward));
}

}  // namespace paddle_ops
