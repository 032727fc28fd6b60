// The tensors of floats that are to be rounded.
#pragma once

#include "checkpoints/checkpoint.hpp"

namespace bitlathe::calibration {

// Or a stack of them.
struct Matrix {
  std::string name;    // in the checkpoint
  std::string module;  // the name of the weight that takes its place
  checkpoints::Entry entry;
  bool is_transposed = false;  // it is stored as [..., K, N]
  bool is_outer = false;       // an embedding, or the output layer

  [[nodiscard]] Shape shape() const;  // [N, K] or [E, N, K], as the next
  [[nodiscard]] Array open() const;
};

// Patterns of modules' names.
struct Selection {
  std::vector<std::string> only;
  std::vector<std::string> skip;
  bool takes_outer = false;  // unless `only` says which
};

// In the order of their names.
std::vector<Matrix> chosen_matrices(const checkpoints::Checkpoint& checkpoint, const Selection& selection);

}  // namespace bitlathe::calibration
