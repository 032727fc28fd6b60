#pragma once

#include <string>

#include "formats/checkpoint.hpp"

namespace bitlathe::formats {

class Origin;

// Puts a checkpoint in the form that transformers' models have: GGUF's tensors get their names and their order of
// rows, and each layer's experts become the two stacks gate_up_proj and down_proj. Returns the config, as JSON.
std::string as_model(Checkpoint& checkpoint, Origin* origin = nullptr);

// The part of that which concerns GGUF.
void translate_gguf(Checkpoint& checkpoint, Origin* origin = nullptr);

}  // namespace bitlathe::formats
