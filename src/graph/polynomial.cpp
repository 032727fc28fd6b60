#include "graph/polynomial.hpp"

#include <algorithm>

#include "base/support/error.hpp"

namespace bitlathe::graph {

Polynomial constant_polynomial(std::int64_t value) { return value != 0 ? Polynomial{{{}, value}} : Polynomial{}; }

void add_product(Polynomial& sum, const Polynomial& a, const Polynomial& b, std::int64_t factor) {
  for (const auto& [left, first] : a) {
    for (const auto& [right, second] : b) {
      Monomial both(left.size() + right.size());
      std::ranges::merge(left, right, both.begin());
      sum[both] += product(product(first, second), factor);
      if (sum[both] == 0) sum.erase(both);
    }
  }
}

std::pair<Polynomial, Polynomial> long_division(Polynomial dividend, const Polynomial& divisor) {
  const auto& [leading, coefficient] = *divisor.rbegin();
  Polynomial quotient;
  Polynomial rest;
  while (!dividend.empty()) {
    const auto [monomial, factor] = *dividend.rbegin();
    if (factor % coefficient != 0 || !std::ranges::includes(monomial, leading)) {
      rest.insert(dividend.extract(monomial));
      continue;
    }
    Monomial ratio;
    std::ranges::set_difference(monomial, leading, std::back_inserter(ratio));
    add_product(dividend, {{ratio, quotient[ratio] = factor / coefficient}}, divisor, -1);
  }
  return {quotient, rest};
}

Polynomial substituted(Polynomial polynomial, int unknown, const Polynomial& value) {
  if (const auto term = polynomial.extract({unknown}))
    add_product(polynomial, value, constant_polynomial(term.mapped()));
  return polynomial;
}

// It wraps, as it may be asked about any point.
std::int64_t evaluate(const Polynomial& polynomial, std::span<const std::int64_t> unknowns) {
  std::uint64_t sum = 0;
  for (const auto& [monomial, coefficient] : polynomial) {
    std::uint64_t term = coefficient;
    for (const int unknown : monomial) term *= unknowns[unknown];
    sum += term;
  }
  return static_cast<std::int64_t>(sum);
}

std::int64_t product(std::int64_t a, std::int64_t b) {
  constexpr std::int64_t largest = std::int64_t{1} << 56;
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || result > largest || result < -largest)
    throw value_error("{} times {} is too large for a size or an index", a, b);
  return result;
}

}  // namespace bitlathe::graph
