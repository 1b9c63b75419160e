#include "tensors/host_memory.h"

#include <sys/mman.h>

#include "core/types.h"

namespace paddle_ops {

// malloc often returns a large block to the system, and 4 KiB page faults on its reuse take longer
// than the kernel that fills it.
void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 4 << 20) return;
  const auto begin = reinterpret_cast<uintptr_t>(block);
  const uintptr_t first = ceil_div(begin, kHugePage) * kHugePage;
  madvise(reinterpret_cast<void*>(first), (begin + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace paddle_ops
