#include "graph/indices.hpp"

#include <algorithm>
#include <numeric>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t largest_product = std::int64_t{1} << 56;

std::int64_t floor_div(std::int64_t value, std::int64_t divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

struct Term {
  Expr atom;
  std::int64_t factor;
};

struct Sum {
  std::vector<Term> terms = {};
  std::int64_t constant = 0;

  void add(const Expr& index, std::int64_t factor) {
    if (index->kind == Kind::number || index->kind == Kind::sum) {
      constant += product(index->numbers.back(), factor);
      for (std::size_t i = 0; i < index->operands.size(); ++i)
        add(index->operands[i], product(index->numbers[i], factor));
      return;
    }
    const auto found = std::ranges::find_if(terms, [&](const Term& term) { return same(term.atom, index); });
    (found != terms.end() ? *found : terms.emplace_back(Term{index, 0})).factor += factor;
    std::erase_if(terms, [](const Term& term) { return term.factor == 0; });
  }

  // x % c + c * (x // c) is x, and x % c + c * (x // c % d) is x % cd.
  bool join_digits() {
    const std::vector<Term> before = terms;
    for (const Term& low : before) {
      if (low.atom->kind != Kind::remainder) continue;
      const auto [index, radix] = std::pair(low.atom->operands[0], low.atom->numbers[0]);
      for (const Term& high : before) {
        if (high.factor != product(low.factor, radix)) continue;
        const Expr rest = quotient(index, radix);
        const bool is_digit = high.atom->kind == Kind::remainder && same(high.atom->operands[0], rest);
        if (!is_digit && !same(high.atom, rest)) continue;
        add(low.atom, -low.factor);
        add(high.atom, -high.factor);
        add(is_digit ? remainder(index, product(radix, high.atom->numbers[0])) : index, low.factor);
        return true;
      }
    }
    return false;
  }

  // The order has nothing to do with extents, so that a kernel's text keeps its form when they change.
  Expr finish() {
    while (join_digits()) continue;
    if (terms.empty()) return whole(constant);
    if (terms.size() == 1 && terms[0].factor == 1 && constant == 0) return terms[0].atom;
    std::ranges::stable_sort(terms, [](const Term& a, const Term& b) {
      return std::tie(a.atom->axes, a.atom->kind, a.atom->depth) < std::tie(b.atom->axes, b.atom->kind, b.atom->depth);
    });
    Node node{.kind = Kind::sum, .low = constant, .high = constant};
    for (const auto& [atom, factor] : terms) {
      node.operands.push_back(atom);
      node.numbers.push_back(factor);
      node.low += product(factor > 0 ? atom->low : atom->high, factor);
      node.high += product(factor > 0 ? atom->high : atom->low, factor);
    }
    node.numbers.push_back(constant);
    return make(std::move(node));
  }
};

// index = first * divisor + second, with all that divides evenly in the first.
std::pair<Expr, Expr> split(const Expr& index, std::int64_t divisor) {
  Sum all;
  all.add(index, 1);
  Sum even{.constant = floor_div(all.constant, divisor)};
  Sum rest{.constant = all.constant - even.constant * divisor};
  for (const auto& [atom, factor] : all.terms)
    factor % divisor == 0 ? even.add(atom, factor / divisor) : rest.add(atom, factor);
  return {even.finish(), rest.finish()};
}

std::pair<Expr, Expr> divided(const Expr& index, std::int64_t divisor) {
  if (divisor == 1) return {index, whole(0)};
  const auto [even, rest] = split(index, divisor);
  const auto [least, most] = std::pair(floor_div(rest->low, divisor), floor_div(rest->high, divisor));
  if (least == most) return {even + whole(least), rest - whole(least * divisor)};
  for (std::size_t i = 0; rest->kind == Kind::sum && i < rest->operands.size(); ++i) {
    const std::int64_t step = std::gcd(rest->numbers[i], divisor);
    const auto [steps, within] = split(rest, step);
    if (step == 1 || within->low < 0 || within->high >= step) continue;
    const auto [high, low] = divided(steps, divisor / step);
    return {even + high, low * whole(step) + within};
  }
  const Expr low = make({.kind = Kind::remainder, .operands = {rest}, .numbers = {divisor}, .high = divisor - 1});
  if (rest->kind == Kind::quotient)
    return {even + quotient(rest->operands[0], product(rest->numbers[0], divisor)), low};
  if (rest->kind == Kind::remainder && rest->numbers[0] % divisor == 0) {
    const auto [inner_high, inner_low] = divided(rest->operands[0], divisor);
    return {even + remainder(inner_high, rest->numbers[0] / divisor), inner_low};
  }
  return {even + make({.kind = Kind::quotient, .operands = {rest}, .numbers = {divisor}, .low = least, .high = most}),
          low};
}

bool is_within(const Expr& index, std::int64_t extent) {
  return index->is_index && index->low >= 0 && index->high < extent;
}

}  // namespace

std::int64_t product(std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || result > largest_product || result < -largest_product)
    throw value_error("{} times {} is too large for a size or an index", a, b);
  return result;
}

Expr axis(std::int64_t id, std::int64_t extent) {
  return extent == 1 ? whole(0) : make({.kind = Kind::axis, .numbers = {id, extent}, .high = extent - 1});
}

Shape extents_of(const Exprs& axes) {
  Shape shape;
  for (const Expr& one : axes) shape.push_back(extent_of(one));
  return shape;
}

std::int64_t count_of(const Exprs& axes) {
  const Shape shape = extents_of(axes);
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, product);
}

Exprs axes_of(const Shape& shape) {
  Exprs axes;
  for (const std::int64_t extent : shape) axes.push_back(axis(std::ssize(axes), extent));
  return axes;
}

Expr weighted_sum(const Exprs& indices, const Shape& factors, std::int64_t constant) {
  Sum sum{.constant = constant};
  for (std::size_t i = 0; i < indices.size(); ++i) sum.add(indices[i], factors[i]);
  return sum.finish();
}

Expr quotient(const Expr& index, std::int64_t divisor) { return divided(index, divisor).first; }
Expr remainder(const Expr& index, std::int64_t divisor) { return divided(index, divisor).second; }

Expr clamped(const Expr& index, std::int64_t extent) {
  if (is_within(index, extent)) return index;
  const auto [low, high] = std::pair(std::clamp<std::int64_t>(index->low, 0, extent - 1),
                                     std::clamp<std::int64_t>(index->high, 0, extent - 1));
  if (low == high) return whole(low);
  return make({.kind = Kind::clamped, .operands = {index}, .numbers = {extent}, .low = low, .high = high});
}

Expr inside(const Expr& index, std::int64_t extent) {
  if (is_within(index, extent) || index->high < 0 || index->low >= extent)
    return number(is_within(index, extent) ? 1 : 0, DType::boolean);
  return make({.kind = Kind::inside, .dtype = DType::boolean, .operands = {index}, .numbers = {extent}});
}

Expr checked(const Expr& value, std::int64_t extent) {
  Expr wide = cast(value, DType::int64);
  if (is_within(wide, extent)) return wide;
  if (const auto known = known_integer(wide); known || extent == 0) {
    if (known >= -extent && known < 0) return whole(*known + extent);
    throw value_error("the index {}is outside an axis of extent {}", known ? text("{} ", *known) : "", extent);
  }
  return make({.kind = Kind::checked, .operands = {wide}, .numbers = {extent}, .high = extent - 1});
}

Expr flat(const Exprs& index, const Shape& shape) { return weighted_sum(index, row_major_strides(shape)); }

Exprs digits(const Expr& position, const Shape& shape) {
  Exprs index(shape.size());
  Expr rest = position;
  for (std::size_t i = shape.size(); i-- > 0;) std::tie(rest, index[i]) = divided(rest, shape[i]);
  return index;
}

std::int64_t stride_along(const Expr& index, const Expr& axis) {
  if (!depends_on(index, axis)) return 0;
  if (index->kind != Kind::sum) return 1;
  std::int64_t least = largest_product;
  for (std::size_t i = 0; i < index->operands.size(); ++i) {
    if (depends_on(index->operands[i], axis)) least = std::min(least, std::abs(index->numbers[i]));
  }
  return least;
}

std::optional<Shape> linear_in(const Expr& index, const Exprs& axes) {
  Sum sum;
  sum.add(index, 1);
  Shape factors(axes.size());
  for (const Term& term : sum.terms) {
    const auto found = std::ranges::find_if(axes, [&](const Expr& one) { return same(one, term.atom); });
    if (found == axes.end()) return std::nullopt;
    factors[found - axes.begin()] = term.factor;
  }
  factors.push_back(sum.constant);
  return factors;
}

}  // namespace bitlathe::graph
