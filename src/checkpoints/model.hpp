#pragma once

#include <string>

#include "checkpoints/checkpoint.hpp"

namespace bitlathe::checkpoints {

// Makes sure that the checkpoint is a model's, and gives a GGUF file transformers' config and names.
void name_as_model(Checkpoint& checkpoint, const Audit& audit);

// Beyond that, puts the tensors in the very form that transformers' models have. Each layer's experts become the two
// stacks gate_up_proj and down_proj. Returns the config, as JSON.
std::string as_model(Checkpoint& checkpoint, const Audit& audit);

}  // namespace bitlathe::checkpoints
