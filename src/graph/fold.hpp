// Constant expressions, worked out on the host.
#pragma once

#include "graph/graph.hpp"

namespace bitlathe::graph {

// The values of an expression over `axes_of(shape)`, in a new row-major array; or in `memory`, if that is given.
Array fold(const Expr& body, const Sizes& shape, DType dtype, void* memory = nullptr);

// Of a constant.
Array values_of(Tensor& tensor);

}  // namespace bitlathe::graph
