// A memory hint that speeds up writing a large CPU result.
#pragma once

#include <cstdint>

namespace paddle_ops {

// Call before the first write to `block`. The advice persists after the block is freed.
void prefer_huge_pages(void* block, int64_t bytes);

}  // namespace paddle_ops
