// An operand of a product, as kernels/graph/gpu_operands.py fetches it.
#pragma once

#include "graph/emit/kernel_text.hpp"

namespace bitlathe::graph {

struct GpuOperand {
  Expr value;  // flattened, and in terms of these three axes
  Expr batch;
  Expr side;
  Expr k;
  DType dtype;                // of its tile
  bool may_transpose;         // the tile may have the sides last
  bool sides_are_neighbours;  // in memory, more than steps of K are

  [[nodiscard]] bool is_copied() const;

  // Defines its functions, whose names start with `name`.
  std::string write(KernelText& kernel, const std::string& name) const;
};

}  // namespace bitlathe::graph
