// The tensors of floats that are to be rounded.
#pragma once

#include "checkpoints/checkpoint.hpp"

namespace bitlathe::calibration {

// A linear layer's, an embedding's, or a stack of experts'.
struct Matrix {
  std::string name;    // in the checkpoint
  std::string module;  // the name of the weight that takes its place
  checkpoints::Entry entry;
  bool is_transposed = false;  // it is stored as [..., K, N]
  bool is_outer = false;       // an embedding, or the output layer

  // Both are [N, K] or [E, N, K], however it is stored.
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] Array open() const;
};

// Patterns of modules' names.
struct Selection {
  std::vector<std::string> only;
  std::vector<std::string> skip;
  bool takes_outer = false;  // those of a model that the engine knows, if `only` is empty
};

// In the order of their names.
std::vector<Matrix> chosen_matrices(const checkpoints::Checkpoint& checkpoint, const Selection& selection);

}  // namespace bitlathe::calibration
