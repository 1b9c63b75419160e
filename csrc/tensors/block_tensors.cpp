#include "tensors/block_tensors.h"

namespace paddle_ops {

// With these limits, the programs' indices cannot overflow.
constexpr int64_t kMaxElementCount = INT32_MAX, kMaxAxisSize = 1 << 28;

void check_block_sizes(const char* name, Sizes sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes)
    PADDLE_OPS_CHECK(size > 0 && size <= kMaxAxisSize && (count *= size) <= kMaxElementCount, name,
                     " has shape ", sizes, "; expected sizes from 1 to ", kMaxAxisSize,
                     ", and at most ", kMaxElementCount, " elements");
}

Tensor empty_in_format(const DeviceContext& context, Sizes sizes, DType dtype,
                       bool is_channels_last) {
  std::vector<int64_t> strides(sizes.size(), 1);
  int64_t stride = is_channels_last ? sizes[1] : 1;
  for (int64_t d = std::ssize(sizes) - 1; d >= 0; --d) {
    if (d != 1 || !is_channels_last) strides[d] = stride, stride *= sizes[d];
  }
  return context.empty(sizes, strides, dtype);
}

convolution::StridedTensor<3> describe_tensor(const DeviceContext& context,
                                              const OptionalTensor& tensor) {
  if (!tensor) return {};
  context.check_same_device(*tensor);
  const Argument argument(*tensor);
  PADDLE_OPS_CHECK(argument.get_last_offset() < kMaxElementCount, "a tensor has ", &argument,
                   "; expected offsets below ", kMaxElementCount);
  // The stride of a size-1 axis is arbitrary, and must not prevent vector accesses.
  const auto get_stride = [&](int64_t d) -> uint32_t {
    return argument.sizes[d] == 1 ? 0 : argument.strides[d];
  };
  convolution::StridedTensor<3> result{argument.data(), get_stride(0), get_stride(1)};
  for (int64_t d = 2; d < argument.rank(); ++d)
    result.strides[3 - argument.rank() + d] = get_stride(d);
  return result;
}

}  // namespace paddle_ops
