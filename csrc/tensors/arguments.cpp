#include "tensors/arguments.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "tensors/host_memory.h"

namespace paddle_ops {
namespace {

// In DType's order.
const int32_t kTorchDTypes[] = {aoti_torch_dtype_uint8(),    aoti_torch_dtype_float16(),
                                aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(),
                                aoti_torch_dtype_float64(),  aoti_torch_dtype_int32(),
                                aoti_torch_dtype_int64()};

constexpr const char* kDTypeNames[] = {"uint8",   "float16", "bfloat16", "float32",
                                       "float64", "int32",   "int64"};

std::string format_part(const char* text) { return text; }
std::string format_part(int64_t number) { return std::to_string(number); }
std::string format_part(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

std::string format_part(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string format_part(const Argument* argument) {
  return "dtype " + format_part(argument->dtype) + ", shape " + format_part(argument->sizes) +
         " and strides " + format_part(argument->strides);
}

std::string format_device(int32_t type, int index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  if (type == aoti_torch_device_type_meta()) return "meta";
  if (type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(index);
  return "type " + std::to_string(type);
}

int32_t get_device_type(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

// Returns the number of DTypes for an unsupported dtype.
int64_t get_dtype_code(const Tensor& tensor) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return std::ranges::find(kTorchDTypes, dtype) - kTorchDTypes;
}

std::string format_device(const Tensor& tensor) {
  return format_device(get_device_type(tensor), tensor.get_device_index());
}

bool is_meta(const Tensor& tensor) {
  return get_device_type(tensor) == aoti_torch_device_type_meta();
}

bool has_data(const Argument& argument) { return argument.numel > 0 && !is_meta(*argument.tensor); }

char* check_storage(const void* data, const Argument& argument) {
  // FSDP, for example, frees a tensor's storage and keeps its shape.
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(argument.tensor->get(), &bytes));
  const int64_t last = argument.tensor->storage_offset() + argument.get_last_offset();
  PADDLE_OPS_CHECK(data && last < bytes / get_element_size(argument.dtype),
                   "a tensor's storage is smaller than its shape requires: it has ",
                   data ? bytes : 0, " bytes; expected more than ", last, " elements for ",
                   &argument);
  return static_cast<char*>(const_cast<void*>(data));
}

// The stable ABI discards the exception of a failed allocation. Python therefore repeats the
// allocation while this call's tensors are alive, and stores the exception for the caller
// (kernels.py).
Tensor allocate_in_python(Sizes sizes, Sizes strides, DType dtype, int32_t device_type,
                          int device_index) {
  using torch::stable::detail::from, torch::stable::detail::to;
  const auto to_vector = [](Sizes values) { return std::vector(values.begin(), values.end()); };
  // A round trip through the stack converts the C API's codes to the enums.
  const auto scalar_type =
      to<torch::headeronly::ScalarType>(from(kTorchDTypes[static_cast<int>(dtype)]));
  const torch::stable::Device device(to<torch::stable::DeviceType>(from(device_type)),
                                     device_index);
  StableIValue stack[] = {from(to_vector(sizes)), from(to_vector(strides)), from(scalar_type),
                          from(device)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("paddle_ops::allocate", "", stack, TORCH_ABI_VERSION));
  const auto tensor = to<OptionalTensor>(stack[0]);
  PADDLE_OPS_CHECK(tensor.has_value(), "a tensor could not be allocated");
  return *tensor;
}

#ifdef USE_CUDA
// The build does not need libtorch_cuda, so it is not linked. Loading it with RTLD_GLOBAL instead
// would let later libraries, such as Paddle's, bind their own symbols to torch's.
void* find_torch_cuda_function(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) raise_error({"libtorch_cuda.so is not loaded or does not export ", name});
  return function;
}

#define TORCH_CUDA_FUNCTION(name) reinterpret_cast<decltype(&name)>(find_torch_cuda_function(#name))
#endif

}  // namespace

void raise_error(std::initializer_list<MessagePart> message) {
  std::string text = "paddle_ops: ";
  for (const MessagePart& part : message)
    text += std::visit([](auto value) { return format_part(value); }, part);
  throw std::runtime_error(text);
}

bool is_float(const Tensor& tensor) {
  const auto dtype = static_cast<DType>(get_dtype_code(tensor));
  return dtype >= DType::F16 && dtype <= DType::F64;
}

DType get_dtype(const Tensor& tensor) {
  const int64_t code = get_dtype_code(tensor);
  PADDLE_OPS_CHECK(code < std::ssize(kTorchDTypes), "a tensor has the unsupported ScalarType ",
                   static_cast<int64_t>(tensor.scalar_type()),
                   "; expected uint8, float16, bfloat16, float32, float64, int32 or int64");
  return static_cast<DType>(code);
}

DType dtype_from_code(int64_t code) {
  PADDLE_OPS_CHECK(code >= 0 && code < std::ssize(kTorchDTypes), "a dtype code is ", code,
                   "; expected 0 to ", std::ssize(kTorchDTypes) - 1);
  return static_cast<DType>(code);
}

Argument::Argument(const Tensor& tensor, int64_t first_axis)
    : tensor(&tensor), first_axis(first_axis) {
  PADDLE_OPS_CHECK(tensor.defined(), "a tensor argument is undefined");
  const auto shape = tensor.sizes();
  sizes = {shape.data(), shape.size()};
  strides = {tensor.strides().data(), shape.size()};
  numel = tensor.numel();
  dtype = get_dtype(tensor);
}

Argument::Argument(const OptionalTensor& tensor, double default_value, int64_t first_axis) {
  if (tensor) *this = Argument(*tensor, first_axis);
  real = default_value;
}

int64_t Argument::get_last_offset() const {
  int64_t last = 0;
  for (int64_t d = 0; d < rank(); ++d) last += (sizes[d] - 1) * strides[d];
  return last;
}

char* Argument::data() const {
  return !has_data(*this) ? nullptr : check_storage(tensor->const_data_ptr(), *this);
}
char* Argument::mutable_data() const {
  return !has_data(*this) ? nullptr : check_storage(tensor->mutable_data_ptr(), *this);
}

bool DeviceContext::supports_device(const Tensor& first) {
  PADDLE_OPS_CHECK(first.defined(), "a tensor argument is undefined");
#ifdef USE_CUDA
  return get_device_type(first) == aoti_torch_device_type_cuda();
#else
  return get_device_type(first) == aoti_torch_device_type_cpu() || is_meta(first);
#endif
}

DeviceContext::DeviceContext(const Tensor& first) {
  PADDLE_OPS_CHECK(supports_device(first),
                   "the tensors are on different devices: the first is on device ",
                   format_device(first).c_str(), ", which this kernel library does not support");
  device_type_ = get_device_type(first);
#ifdef USE_CUDA
  device_index = first.get_device_index();
  static const auto create_guard = TORCH_CUDA_FUNCTION(aoti_torch_create_cuda_guard);
  static const auto delete_guard = TORCH_CUDA_FUNCTION(aoti_torch_delete_cuda_guard);
  static const auto current_stream = TORCH_CUDA_FUNCTION(aoti_torch_get_current_cuda_stream);
  CUDAGuardHandle guard;
  TORCH_ERROR_CODE_CHECK(create_guard(device_index, &guard));
  guard_ = {guard, delete_guard};
  TORCH_ERROR_CODE_CHECK(current_stream(device_index, &stream));
#endif
}

bool DeviceContext::is_on_device(const Tensor& tensor) const {
  return get_device_type(tensor) == device_type_ &&
         (device_index < 0 || tensor.get_device_index() == device_index);
}

void DeviceContext::check_same_device(const Tensor& tensor) const {
  PADDLE_OPS_CHECK(is_on_device(tensor), "the tensors are on different devices: one is on device ",
                   format_device(tensor).c_str(), "; expected ",
                   format_device(device_type_, device_index).c_str());
}

Tensor DeviceContext::empty(Sizes sizes, Sizes strides, DType dtype) const {
  int64_t bytes = get_element_size(dtype);
  if (std::ranges::count(sizes, 0)) bytes = 0;
  for (const int64_t size : sizes)
    PADDLE_OPS_CHECK(!__builtin_mul_overflow(bytes, size, &bytes),
                     "the byte size of a result with shape ", sizes, " and dtype ", dtype,
                     " overflows int64");
  AtenTensorHandle handle;
  const AOTITorchError status = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                         kTorchDTypes[static_cast<int>(dtype)],
                                                         device_type_, device_index, &handle);
  Tensor tensor = status == AOTI_TORCH_SUCCESS
                      ? Tensor(handle)
                      : allocate_in_python(sizes, strides, dtype, device_type_, device_index);
  if (device_type_ == aoti_torch_device_type_cpu()) prefer_huge_pages(tensor.data_ptr(), bytes);
  return tensor;
}

Tensor DeviceContext::empty_bytes(int64_t count) const {
  const int64_t stride = 1;
  return empty({&count, 1}, {&stride, 1}, DType::Bit);
}

// The caching allocator reuses a released block only for later work on the same stream.
Workspace DeviceContext::allocate_workspace(int64_t bytes) const {
  const auto owner = std::make_shared<Tensor>(empty_bytes(bytes));
  return {owner, owner->data_ptr()};
}

}  // namespace paddle_ops
