// Polynomials with integer coefficients, in unknowns that are numbered from 0.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace bitlathe::graph {

using Monomial = std::vector<int>;  // the unknowns that are multiplied, in order

struct ByDegree {
  bool operator()(const Monomial& a, const Monomial& b) const {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  }
};

using Polynomial = std::map<Monomial, std::int64_t, ByDegree>;  // no coefficient is 0

Polynomial constant_polynomial(std::int64_t value);

// Adds `factor` times the product of the other two.
void add_product(Polynomial& sum, const Polynomial& a, const Polynomial& b, std::int64_t factor = 1);

// The quotient, and the terms that the divisor's leading one does not divide.
std::pair<Polynomial, Polynomial> long_division(Polynomial dividend, const Polynomial& divisor);

// With `value` in the place of the unknown, in which the polynomial must be linear.
Polynomial substituted(Polynomial polynomial, int unknown, const Polynomial& value);

std::int64_t evaluate(const Polynomial& polynomial, std::span<const std::int64_t> unknowns);

// Throws if it does not fit.
std::int64_t product(std::int64_t a, std::int64_t b);

}  // namespace bitlathe::graph
