// The device, stream and allocator that the framework provides to a backend's loops.
#pragma once

#include <cstdint>
#include <memory>

namespace paddle_ops {

// Uninitialized memory on the operands' device, valid for all work enqueued before its release.
using Workspace = std::shared_ptr<void>;

struct LaunchContext {
  int device_index = -1;
  void* stream = nullptr;

  virtual Workspace allocate_workspace(int64_t bytes) const = 0;

 protected:
  ~LaunchContext() = default;
};

}  // namespace paddle_ops
