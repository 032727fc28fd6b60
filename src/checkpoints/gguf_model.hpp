// llama.cpp's tensors, as transformers has them.
#pragma once

#include "checkpoints/checkpoint.hpp"

namespace bitlathe::checkpoints {

// Gives the checkpoint a config, and its tensors their names and their order of rows. Stacks of experts stay as they
// are, and so does the order of Qwen3.5's heads of values.
void translate_gguf(Checkpoint& checkpoint, const Audit& audit);

// The same for other tensors of a file that has its config.
Entries translated(const Checkpoint& checkpoint, Entries entries);

// In GGUF value head i has key head i % key_heads, and in transformers neighbours share one. To undo that moves the
// columns of a weight, and so costs a K-quant its second level of scales.
void untile_value_heads(Checkpoint& checkpoint);

}  // namespace bitlathe::checkpoints
