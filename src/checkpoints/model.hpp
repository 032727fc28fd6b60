#pragma once

#include <string>

#include "checkpoints/checkpoint.hpp"

namespace bitlathe::checkpoints {

// Puts a checkpoint in the form that transformers' models have: GGUF's tensors get their names and their order of
// rows, and each layer's experts become the two stacks gate_up_proj and down_proj. Returns the config, as JSON.
std::string as_model(Checkpoint& checkpoint, const Audit& audit);

// The part of that which concerns GGUF.
void translate_gguf(Checkpoint& checkpoint, const Audit& audit);

}  // namespace bitlathe::checkpoints
