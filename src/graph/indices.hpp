// Indices in their normal form: a constant plus multiples of axes, quotients, remainders and the like.
#pragma once

#include "graph/expression.hpp"

namespace bitlathe::graph {

// An axis of extent 1 is the number 0.
Expr axis(std::int64_t id, const Size& extent);
inline Size extent_of(const Expr& axis) { return axis->kind == Kind::axis ? axis->numbers[1] : 1; }
Sizes extents_of(const Exprs& axes);
inline Size count_of(const Exprs& axes) { return count_of(extents_of(axes)); }

// Those of a tensor's own expression, whose ids are their positions.
Exprs axes_of(const Sizes& shape);

Expr weighted_sum(const Exprs& indices, const Sizes& factors, const Size& constant = 0);
Expr quotient(const Expr& index, const Size& divisor);
Expr remainder(const Expr& index, const Size& divisor);
Expr clamped(const Expr& index, const Size& extent);
Expr inside(const Expr& index, const Size& extent);
Expr checked(const Expr& value, const Size& extent);

// Between an index of a shape and its row-major position.
Expr flat(const Exprs& index, const Sizes& shape);
Exprs digits(const Expr& position, const Sizes& shape);

// Roughly how far a step of the axis moves the index.
std::int64_t stride_along(const Expr& index, const Expr& axis);

// Each axis's factor and then the constant, if the index is no more than that.
std::optional<Sizes> linear_in(const Expr& index, const Exprs& axes);

}  // namespace bitlathe::graph
