#include "graph/onnx/rules/math.hpp"

#include <cmath>
#include <numbers>

namespace bitlathe::graph::onnx {
namespace {

constexpr double near_zero = 0.25;  // below which adding 1 would lose digits
constexpr double huge = 1e9;        // above which adding 1 changes nothing, and a square may overflow

// x times a polynomial in it, whose constant term is 1. float64 takes twice the terms.
Expr series(const Expr& x, const Expr& variable, int terms, double (*coefficient)(int)) {
  if (x->dtype == DType::float64) terms *= 2;
  Expr sum = like(x, coefficient(terms - 1));
  for (int i = terms - 1; i-- > 0;) sum = sum * variable + coefficient(i);
  return x * sum;
}

// Of a function that is odd.
Expr with_sign_of(const Expr& x, const Expr& size) {
  return select(less(x, 0), negated(size), select(is_equal(x, like(x, 0)), x, size));
}

Expr whole_power(const Expr& base, const Expr& exponent) {
  constexpr int bits = 6;  // a higher power overflows, unless its parity is all that counts
  const Expr parity = exponent & whole(1);
  const Expr count = smaller(absolute(exponent), parity + whole((1 << bits) - 2));
  Expr result = like(base, 1);
  Expr square = base;
  for (int bit = 0; bit < bits; ++bit, square = square * square)
    result = select(is_equal(count & whole(1 << bit), whole(0)), result, result * square);
  return select(less(exponent, 0) & less(like(base, 1), absolute(base)), like(base, 0), result);
}

}  // namespace

Expr log_of_one_plus(const Expr& x) {
  const Expr t = x / (x + 2);
  return select(less(absolute(x), near_zero),
                series(x / (x * 0.5 + 1), t * t, 5, [](int i) { return 1.0 / (2 * i + 1); }), log_of(x + 1));
}

Expr exp_minus_one(const Expr& x) {
  return select(less(absolute(x), near_zero), series(x, x, 7, [](int i) { return 1 / std::tgamma(i + 2); }),
                exp_of(x) - 1);
}

Expr softplus(const Expr& x) { return larger(x, like(x, 0)) + log_of_one_plus(exp_of(negated(absolute(x)))); }

Expr gelu(const Expr& x, bool is_approximate) {
  if (!is_approximate) return x * 0.5 * (call(Function::erf, x / std::numbers::sqrt2) + 1);
  return x * sigmoid((x + x * x * x * 0.044715) * (2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
}

Expr arcsine(const Expr& x) { return call(Function::atan, x / sqrt_of((like(x, 1) - x) * (x + 1))); }
Expr arccosine(const Expr& x) { return call(Function::atan, sqrt_of((like(x, 1) - x) / (x + 1))) * 2; }

// Half the exponential is a product of two, so as not to overflow before the result does.
Expr hyperbolic_cosine(const Expr& x) {
  const Expr root = exp_of(absolute(x) * 0.5);
  return root * 0.5 * root + like(x, 0.5) / root / root;
}

Expr hyperbolic_sine(const Expr& x) {
  const Expr root = exp_of(absolute(x) * 0.5);
  return select(less(absolute(x), 1), series(x, x * x, 6, [](int i) { return 1 / std::tgamma(2 * i + 2); }),
                with_sign_of(x, root * 0.5 * root - like(x, 0.5) / root / root));
}

Expr area_sine(const Expr& x) {
  const Expr size = absolute(x);
  return with_sign_of(x, select(less(size, huge), log_of_one_plus(size + size * size / (sqrt_of(size * size + 1) + 1)),
                                log_of(size) + std::numbers::ln2));
}

Expr area_cosine(const Expr& x) {
  return select(less(x, huge), log_of_one_plus(x - 1 + sqrt_of(x - 1) * sqrt_of(x + 1)), log_of(x) + std::numbers::ln2);
}

Expr area_tangent(const Expr& x) { return (log_of_one_plus(x) - log_of_one_plus(negated(x))) * 0.5; }

Expr divided(const Expr& a, const Expr& b) {
  if (is_float(a->dtype)) return a / b;
  Expr below = call(Function::floor_divide, a, b);
  const Expr is_negative = less(below, 0);
  if (known_integer(is_negative) == 0) return below;
  return below + cast(is_negative & call(Function::not_equal, call(Function::modulo, a, b), like(a, 0)), a->dtype);
}

Expr modulo(const Expr& a, const Expr& b, bool truncates) {
  if (!is_float(a->dtype)) return truncates ? a - divided(a, b) * b : call(Function::modulo, a, b);
  Expr rest = call(Function::fmod, a, b);
  if (truncates) return rest;
  const Expr differs = call(Function::not_equal, less(rest, 0), less(b, 0));
  return select(is_equal(rest, like(a, 0)), select(less(b, 0), like(a, -0.0), like(a, 0)),
                select(differs, rest + b, rest));
}

Expr raised(const Expr& base, const Expr& exponent) {
  const std::optional<double> known = known_number(exponent);
  if (known == 0.5 && is_float(base->dtype)) return sqrt_of(base);
  for (Expr result = base; const double count : {1, 2, 3, 4}) {
    if (known == count) return result;
    result = result * base;
  }
  if (is_float(base->dtype)) return call(Function::power, base, cast(exponent, base->dtype));
  Expr exact = whole_power(base, wide(exponent));
  if (!is_float(exponent->dtype)) return exact;
  return select(is_equal(floor_of(exponent), exponent), exact,
                cast(call(Function::power, real(base), real(exponent)), base->dtype));
}

Expr shifted(const Expr& x, const Expr& count, bool is_left) {
  const Expr highest = like(x, 8 * size_of(x->dtype) - 1);
  const Expr is_valid = is_at_most(like(x, 0), count) & is_at_most(count, highest);
  return select(is_valid, call(is_left ? Function::shift_left : Function::shift_right, x, count),
                is_left ? like(x, 0) : like(x, 0) - cast(less(x, 0), x->dtype));
}

}  // namespace bitlathe::graph::onnx
