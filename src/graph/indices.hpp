// Indices in their normal form: a constant plus multiples of axes, quotients, remainders and the like.
#pragma once

#include "graph/expression.hpp"

namespace bitlathe::graph {

// An axis of extent 1 is the number 0.
Expr axis(std::int64_t id, std::int64_t extent);
inline std::int64_t extent_of(const Expr& axis) { return axis->high + 1; }
Shape extents_of(const Exprs& axes);
std::int64_t count_of(const Exprs& axes);

// Those of a tensor's own expression, whose ids are their positions.
Exprs axes_of(const Shape& shape);

Expr weighted_sum(const Exprs& indices, const Shape& factors, std::int64_t constant = 0);
Expr quotient(const Expr& index, std::int64_t divisor);
Expr remainder(const Expr& index, std::int64_t divisor);
Expr clamped(const Expr& index, std::int64_t extent);
Expr inside(const Expr& index, std::int64_t extent);
Expr checked(const Expr& value, std::int64_t extent);

// Between an index of a shape and its row-major position.
Expr flat(const Exprs& index, const Shape& shape);
Exprs digits(const Expr& position, const Shape& shape);

// Roughly how far a step of the axis moves the index: exactly, if the index is linear in it.
std::int64_t stride_along(const Expr& index, const Expr& axis);

// Each axis's factor and then the constant, if the index is no more than that.
std::optional<Shape> linear_in(const Expr& index, const Exprs& axes);

// Throws if it does not fit.
std::int64_t product(std::int64_t a, std::int64_t b);

}  // namespace bitlathe::graph
