#pragma once

#include "graph/group.hpp"
#include "graph/passes/padding.hpp"

namespace bitlathe::graph {

// Adds the transformed input and the products of the convolution `y`, and gives its element from those. Null if that
// would not pay.
Expr by_winograd(Graph& graph, const Tensor& y, const Product& product, const Padded& x);

}  // namespace bitlathe::graph
