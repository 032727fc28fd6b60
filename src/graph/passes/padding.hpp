// An operand that is a fill outside its tensor, as an element of a larger tensor.
#pragma once

#include "graph/graph.hpp"

namespace bitlathe::graph {

struct Padded {
  Tensor* source;
  Exprs index;  // in the larger one
  Sizes shape;
  Sizes before;  // how far each axis reaches before the source's

  // Of the larger one. The index may lie past its end.
  [[nodiscard]] Expr element(const Exprs& at, const Expr& fill) const;
};

// Nothing, unless `guard` says no more than that some of the load's indices are inside their axes.
std::optional<Padded> as_padded(const Expr& load, const Expr& guard);

// What is chosen in place of zero, and when.
std::pair<Expr, Expr> unguarded(Expr operand);

}  // namespace bitlathe::graph
