// Copies a Transposition through vector registers.
#pragma once

#include "core/transposition.h"

namespace paddle_ops::cpu {

void transpose(const Transposition& transposition);

}  // namespace paddle_ops::cpu
