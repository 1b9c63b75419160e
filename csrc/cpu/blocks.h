// Emulates a GPU for the block programs of cuda/blocks.cuh, so that tests need none.
#pragma once

#include <cstring>
#include <memory>

#include "core/launch_context.h"
#include "core/values.h"

namespace paddle_ops::cpu {

// So few that a small test already gives each thread several work items.
inline int get_sm_count(int) { return 1; }

template <class Program>
void run_blocks(const Program& program, int64_t block_count, const LaunchContext&) {
  const auto shared = std::make_unique<typename Program::Shared>();
  for (int64_t block = 0; block < block_count; ++block) {
    std::memset(shared.get(), 0xff, sizeof *shared);  // NaN, which exposes an unwritten element
    static_for<Program::kStageCount>([&](auto stage) {
      for (int thread = 0; thread < Program::kThreads; ++thread)
        program.template run_stage<stage>(*shared, block, thread);
    });
  }
}

}  // namespace paddle_ops::cpu
