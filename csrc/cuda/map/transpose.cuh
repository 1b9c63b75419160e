// Copies a Transposition through shared memory.
#pragma once

#include "core/launch_context.h"
#include "core/transposition.h"

namespace paddle_ops::cuda {

void transpose(const Transposition& transposition, const LaunchContext& context);

}  // namespace paddle_ops::cuda
