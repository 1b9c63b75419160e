#include <stdexcept>
#include <string>

#include "cuda/runtime.cuh"

namespace paddle_ops::cuda {

void check_cuda_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("paddle_ops: CUDA error: ") + cudaGetErrorString(status));
}

int get_sm_count(int device) {
  int count;
  check_cuda_status(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

void zero_memory(void* memory, int64_t bytes, const LaunchContext& context) {
  check_cuda_status(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(context.stream)));
}

namespace {
__global__ void probe() {}

// Queries the code that the device runs, which may be compiled from an older architecture's PTX.
bool supports_programmatic_launch(int device) {
  static thread_local int cached_device = -1;
  static thread_local bool is_supported;
  if (device != cached_device) {
    cudaFuncAttributes attributes;
    check_cuda_status(cudaFuncGetAttributes(&attributes, probe));
    cached_device = device, is_supported = attributes.ptxVersion >= 90;
  }
  return is_supported;
}
}  // namespace

void launch_erased(const void* kernel, dim3 blocks, dim3 threads, int shared_bytes,
                   const LaunchContext& context, const void* arguments, LaunchMode mode) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const bool is_programmatic = mode == LaunchMode::kProgrammaticDependent &&
                               supports_programmatic_launch(context.device_index);
  const cudaLaunchConfig_t config{blocks,
                                  threads,
                                  static_cast<size_t>(shared_bytes),
                                  static_cast<cudaStream_t>(context.stream),
                                  &attribute,
                                  is_programmatic};
  void* pointer = const_cast<void*>(arguments);
  check_cuda_status(cudaLaunchKernelExC(&config, kernel, &pointer));
}

// Returns null if the kernels can run on the current device, or else the CUDA error's name and
// text.
extern "C" __attribute__((visibility("default"))) const char* paddle_ops_cuda_problem() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  cudaGetLastError();
  // An allocation failure may be transient; otherwise a later launch reports it.
  if (status == cudaSuccess || status == cudaErrorMemoryAllocation) return nullptr;
  thread_local std::string message;
  message = std::string(cudaGetErrorName(status)) + " " + cudaGetErrorString(status);
  return message.c_str();
}

#define PADDLE_OPS_QUOTE(tokens) #tokens
#define PADDLE_OPS_TEXT(tokens) PADDLE_OPS_QUOTE(tokens)

extern "C" __attribute__((visibility("default"))) const char* paddle_ops_cuda_build() {
  return "CUDA " PADDLE_OPS_TEXT(__CUDACC_VER_MAJOR__) "." PADDLE_OPS_TEXT(
      __CUDACC_VER_MINOR__) " for " PADDLE_OPS_TEXT(PADDLE_OPS_ARCHITECTURES);
}

}  // namespace paddle_ops::cuda
