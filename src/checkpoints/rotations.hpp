// Some quantizers rotate a layer's input or output at run time. Here the rotation goes into the weight, which is then
// float16: its codes are low-bit only in the rotated basis.
#pragma once

#include "checkpoints/quantization_config.hpp"

namespace bitlathe::checkpoints {

// Those that GPTQModel's `rotation` and compressed-tensors' `transform_config` declare.
void fold_rotations(Entries& entries, const Quantization& quantization, const Audit& audit);

}  // namespace bitlathe::checkpoints
