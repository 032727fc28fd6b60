// What MLX changes in a model besides quantizing it.
#pragma once

#include "checkpoints/entry.hpp"

namespace bitlathe::checkpoints {

// Gives the tensors the names, shapes and values that transformers has.
void translate_mlx(Entries& entries);

}  // namespace bitlathe::checkpoints
