// Functions of elements, made of those that kernels have.
#pragma once

#include <limits>

#include "base/types/dtype.hpp"
#include "graph/graph.hpp"

namespace bitlathe::graph::onnx {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

inline Expr like(const Expr& x, double value) { return number(value, x->dtype); }
inline Expr real(const Expr& x) { return cast(x, DType::float32); }
inline Expr real(double value) { return number(value, DType::float32); }
inline Expr wide(const Expr& x) { return cast(x, DType::int64); }
inline Expr truth(bool holds) { return number(holds ? 1 : 0, DType::boolean); }
inline Expr zero_of(const Tensor& tensor) { return number(0, value_type(tensor.dtype)); }

inline Expr is_equal(const Expr& a, const Expr& b) { return call(Function::equal, a, b); }
inline Expr is_at_most(const Expr& a, const Expr& b) { return call(Function::less_equal, a, b); }
inline Expr is_nan(const Expr& x) { return call(Function::not_equal, x, x); }
inline Expr larger(const Expr& a, const Expr& b) { return call(Function::maximum, a, b); }
inline Expr smaller(const Expr& a, const Expr& b) { return call(Function::minimum, a, b); }
inline Expr between(const Expr& x, double low, double high) { return smaller(larger(x, like(x, low)), like(x, high)); }
inline Expr negated(const Expr& x) { return is_float(x->dtype) ? x * -1 : like(x, 0) - x; }
inline Expr square(const Expr& x) { return x * x; }
inline Expr inverse(const Expr& x) { return like(x, 1) / x; }
inline Expr absolute(const Expr& x) { return select(is_at_most(x, like(x, 0)), like(x, 0) - x, x); }
inline Expr exp_of(const Expr& x) { return call(Function::exp, x); }
inline Expr log_of(const Expr& x) { return call(Function::log, x); }
inline Expr sqrt_of(const Expr& x) { return call(Function::sqrt, x); }
inline Expr floor_of(const Expr& x) { return call(Function::floor, x); }
inline Expr ceiling_of(const Expr& x) { return negated(floor_of(negated(x))); }
inline Expr sigmoid(const Expr& x) { return inverse(exp_of(negated(x)) + 1); }

// A value as an index, once it is brought into the axis.
inline Expr nearest_inside(const Expr& value, const Size& extent) {
  return checked(smaller(larger(wide(value), whole(0)), whole(extent - 1)), extent);
}

Expr log_of_one_plus(const Expr& x);
Expr exp_minus_one(const Expr& x);
Expr softplus(const Expr& x);
Expr gelu(const Expr& x, bool is_approximate);

Expr arcsine(const Expr& x);
Expr arccosine(const Expr& x);
Expr hyperbolic_sine(const Expr& x);
Expr hyperbolic_cosine(const Expr& x);
Expr area_sine(const Expr& x);
Expr area_cosine(const Expr& x);
Expr area_tangent(const Expr& x);

// Integers round towards zero.
Expr divided(const Expr& a, const Expr& b);

// With the divisor's sign, or if it truncates the dividend's.
Expr modulo(const Expr& a, const Expr& b, bool truncates);

Expr raised(const Expr& base, const Expr& exponent);

// By any count: one that is negative or too large shifts all bits out.
Expr shifted(const Expr& x, const Expr& count, bool is_left);

}  // namespace bitlathe::graph::onnx
