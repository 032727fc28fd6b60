#pragma once

#include "checkpoints/checkpoint.hpp"

namespace bitlathe::checkpoints {

// A GGUF file's settings, as transformers' config. Those that it holds as tensors are taken out of the checkpoint.
Settings gguf_config(Checkpoint& checkpoint, const Audit& audit);

}  // namespace bitlathe::checkpoints
