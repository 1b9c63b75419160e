// Tensor arguments, devices and allocation on the stable ABI.
//
// Python validates the arguments of public ops. The checks in the bindings prevent out-of-bounds
// accesses when an internal op is called directly.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/launch_context.h"
#include "core/types.h"

namespace paddle_ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::span<const int64_t>;

struct Argument;

// An Argument prints as its dtype, shape and strides.
using MessagePart = std::variant<const char*, int64_t, DType, Sizes, const Argument*>;

// Throws a std::runtime_error with the concatenation of `message`.
[[noreturn, gnu::cold]] void raise_error(std::initializer_list<MessagePart> message);

// Evaluates the message only if `condition` is false.
#define PADDLE_OPS_CHECK(condition, ...) ((condition) ? void() : raise_error({__VA_ARGS__}))

// A tensor or a Python number, and the alignment of its axes with the result's.
struct Argument {
  const Tensor* tensor = nullptr;
  Sizes sizes, strides;
  int64_t numel = 1;
  DType dtype = DType::F32;
  int64_t first_axis = -1;  // -1 aligns the last axes
  double real = 0;          // a number's value
  int64_t integer = 0;
  bool is_placeholder = false;  // represents a full-size tensor whose values are unused

  Argument() = default;
  Argument(const Tensor& tensor, int64_t first_axis = -1);
  Argument(const OptionalTensor& tensor, double default_value, int64_t first_axis = -1);

  int64_t rank() const { return sizes.size(); }
  int64_t get_last_offset() const;
  char* data() const;
  char* mutable_data() const;
};

// The device of a call. On CUDA it sets the current device and uses its current stream. On the meta
// device a call allocates its results and runs no loop.
class DeviceContext final : public LaunchContext {
 public:
  explicit DeviceContext(const Tensor& first);
  static bool supports_device(const Tensor& first);

  bool has_memory() const { return device_type_ != aoti_torch_device_type_meta(); }
  bool is_on_device(const Tensor& tensor) const;
  void check_same_device(const Tensor& tensor) const;
  Tensor empty(Sizes sizes, Sizes strides, DType dtype) const;
  Tensor empty_bytes(int64_t count) const;
  Workspace allocate_workspace(int64_t bytes) const override;

 private:
  int32_t device_type_;
#ifdef USE_CUDA  // the generic DeviceGuard would guard a PrivateUse1 backend, once one is
                 // registered
  std::unique_ptr<CUDAGuardOpaque, AOTITorchError (*)(CUDAGuardHandle)> guard_{nullptr, nullptr};
#endif
};

bool is_float(const Tensor& tensor);

// DType::Bit stands for uint8.
DType get_dtype(const Tensor& tensor);

// The inverse of Python's DTYPE_CODES.
DType dtype_from_code(int64_t code);

}  // namespace paddle_ops
