#pragma once

#include "graph/group.hpp"

namespace bitlathe::graph {

// For a pass that comes after the layouts: a row-major tensor along these axes that holds the expression, with its own
// kernel, which runs before the one that makes `user`. Gives a load of it.
Expr stored_before(const Tensor& user, const Expr& value, const Exprs& axes, Graph& graph, std::vector<Group>& groups);

}  // namespace bitlathe::graph
