#include "graph/indices.hpp"

#include <algorithm>
#include <limits>

#include "base/support/error.hpp"

namespace bitlathe::graph {
namespace {

struct Term {
  Expr atom;
  Size factor;
};

struct Sum {
  std::vector<Term> terms = {};
  Size constant = 0;

  void add(const Expr& index, const Size& factor) {
    if (index->kind == Kind::number || index->kind == Kind::size || index->kind == Kind::sum) {
      constant += index->numbers.back() * factor;
      for (std::size_t i = 0; i < index->operands.size(); ++i) add(index->operands[i], index->numbers[i] * factor);
      return;
    }
    const auto found = std::ranges::find_if(terms, [&](const Term& term) { return same(term.atom, index); });
    (found != terms.end() ? *found : terms.emplace_back(Term{index, 0})).factor += factor;
    std::erase_if(terms, [](const Term& term) { return identical(term.factor, 0); });
  }

  // x % c + c * (x // c) is x, and x % c + c * (x // c % d) is x % cd.
  bool join_digits() {
    const std::vector<Term> before = terms;
    for (const Term& low : before) {
      if (low.atom->kind != Kind::remainder) continue;
      const auto [index, radix] = std::pair(low.atom->operands[0], low.atom->numbers[0]);
      for (const Term& high : before) {
        if (!identical(high.factor, low.factor * radix)) continue;
        const Expr rest = quotient(index, radix);
        const bool is_digit = high.atom->kind == Kind::remainder && same(high.atom->operands[0], rest);
        if (!is_digit && !same(high.atom, rest)) continue;
        add(low.atom, -low.factor);
        add(high.atom, -high.factor);
        add(is_digit ? remainder(index, radix * high.atom->numbers[0]) : index, low.factor);
        return true;
      }
    }
    return false;
  }

  // The order has nothing to do with extents, so that a kernel's text keeps its form when they change.
  Expr finish() {
    while (join_digits()) continue;
    if (terms.empty()) return whole(constant);
    if (terms.size() == 1 && identical(terms[0].factor, 1) && identical(constant, 0)) return terms[0].atom;
    std::ranges::stable_sort(terms, [](const Term& a, const Term& b) {
      return std::tie(a.atom->axes, a.atom->kind, a.atom->depth) < std::tie(b.atom->axes, b.atom->kind, b.atom->depth);
    });
    Node node{.kind = Kind::sum, .low = constant, .high = constant};
    for (const auto& [atom, factor] : terms) {
      node.operands.push_back(atom);
      node.numbers.push_back(factor);
      node.low += (factor >= 0 ? atom->low : atom->high) * factor;
      node.high += (factor >= 0 ? atom->high : atom->low) * factor;
    }
    node.numbers.push_back(constant);
    return make(std::move(node));
  }
};

// index = first * divisor + second, with all that divides evenly in the first.
std::pair<Expr, Expr> split(const Expr& index, const Size& divisor) {
  Sum all;
  all.add(index, 1);
  const bool is_fixed = all.constant.is_fixed() && divisor.is_fixed();
  Sum even{.constant = is_fixed ? all.constant / divisor : exact_quotient(all.constant, divisor).value_or(0)};
  Sum rest{.constant = all.constant - even.constant * divisor};
  for (const auto& [atom, factor] : all.terms) {
    const std::optional<Size> ratio = exact_quotient(factor, divisor);
    ratio ? even.add(atom, *ratio) : rest.add(atom, factor);
  }
  return {even.finish(), rest.finish()};
}

bool is_within(const Expr& index, const Size& extent) {
  return index->is_index && index->low.hint() >= 0 && surely_at_most(index->high + 1, extent) && index->low >= 0;
}

std::pair<Expr, Expr> divided(const Expr& index, const Size& divisor) {
  if (identical(divisor, 1)) return {index, whole(0)};
  const auto [even, rest] = split(index, divisor);
  if (const std::optional<Size> size = known_size(rest)) return {even + whole(*size / divisor), whole(*size % divisor)};
  const Size first = rest->low.is_fixed() && divisor.is_fixed() ? rest->low / divisor : 0;
  if (const Expr within = rest - whole(first * divisor); is_within(within, divisor))
    return {even + whole(first), within};
  for (std::size_t i = 0; rest->kind == Kind::sum && i < rest->operands.size(); ++i) {
    const Size step = common_factor(rest->numbers[i], divisor);
    const auto [steps, within] = split(rest, step);
    if (identical(step, 1) || !is_within(within, step)) continue;
    const auto [high, low] = divided(steps, divisor / step);
    return {even + high, low * whole(step) + within};
  }
  if (rest->kind == Kind::remainder && surely_divides(divisor, rest->numbers[0])) {
    const auto [inner_high, inner_low] = divided(rest->operands[0], divisor);
    return {even + remainder(inner_high, rest->numbers[0] / divisor), inner_low};
  }
  const Expr low = make({.kind = Kind::remainder, .operands = {rest}, .numbers = {divisor}, .high = divisor - 1});
  if (rest->kind == Kind::quotient) return {even + quotient(rest->operands[0], rest->numbers[0] * divisor), low};
  const auto [least, most] = std::pair(rest->low / divisor, rest->high / divisor);
  return {even + make({.kind = Kind::quotient, .operands = {rest}, .numbers = {divisor}, .low = least, .high = most}),
          low};
}

}  // namespace

Expr axis(std::int64_t id, const Size& extent) {
  return extent == 1 ? whole(0) : make({.kind = Kind::axis, .numbers = {id, extent}, .high = extent - 1});
}

Sizes extents_of(const Exprs& axes) {
  Sizes shape;
  for (const Expr& one : axes) shape.push_back(extent_of(one));
  return shape;
}

Exprs axes_of(const Sizes& shape) {
  Exprs axes;
  for (const Size& extent : shape) axes.push_back(axis(std::ssize(axes), extent));
  return axes;
}

Expr weighted_sum(const Exprs& indices, const Sizes& factors, const Size& constant) {
  Sum sum{.constant = constant};
  for (std::size_t i = 0; i < indices.size(); ++i) sum.add(indices[i], factors[i]);
  return sum.finish();
}

Expr quotient(const Expr& index, const Size& divisor) { return divided(index, divisor).first; }
Expr remainder(const Expr& index, const Size& divisor) { return divided(index, divisor).second; }

// Bounds need not be tight, so one that varies is not compared.
Expr clamped(const Expr& index, const Size& extent) {
  if (is_within(index, extent)) return index;
  const auto bound = [&](const Size& given, const Size& otherwise) {
    return given.is_fixed() && extent.is_fixed() ? std::clamp<Size>(given, 0, extent - 1) : otherwise;
  };
  const auto [low, high] = std::pair(bound(index->low, 0), bound(index->high, extent - 1));
  if (identical(low, high) || index->high.most() <= 0) return whole(low);
  return make({.kind = Kind::clamped, .operands = {index}, .numbers = {extent}, .low = low, .high = high});
}

Expr inside(const Expr& index, const Size& extent) {
  if (is_within(index, extent)) return number(1, DType::boolean);
  if (surely_at_most(index->high, -1) || surely_at_most(extent, index->low)) return number(0, DType::boolean);
  return make({.kind = Kind::inside, .dtype = DType::boolean, .operands = {index}, .numbers = {extent}});
}

Expr checked(const Expr& value, const Size& extent) {
  Expr wide = cast(value, DType::int64);
  if (is_within(wide, extent)) return wide;
  if (const std::optional<Size> known = known_size(wide); known || extent == 0) {
    if (known && *known >= -extent && *known < 0) return whole(*known + extent);
    throw value_error("the index {}is outside an axis of extent {}", known ? text("{} ", *known) : "", extent);
  }
  return make({.kind = Kind::checked, .operands = {wide}, .numbers = {extent}, .high = extent - 1});
}

Expr flat(const Exprs& index, const Sizes& shape) { return weighted_sum(index, dense_strides(shape)); }

Exprs digits(const Expr& position, const Sizes& shape) {
  Exprs index(shape.size());
  Expr rest = position;
  for (std::size_t i = shape.size(); i-- > 0;)
    std::tie(rest, index[i]) = shape[i] == 1 ? std::pair(rest, whole(0)) : divided(rest, shape[i]);
  return index;
}

std::int64_t stride_along(const Expr& index, const Expr& axis) {
  if (!depends_on(index, axis)) return 0;
  if (index->kind != Kind::sum) return 1;
  std::int64_t least = std::numeric_limits<std::int64_t>::max() - 1;
  for (std::size_t i = 0; i < index->operands.size(); ++i) {
    if (depends_on(index->operands[i], axis)) least = std::min(least, std::abs(index->numbers[i].hint()));
  }
  return least;
}

std::optional<Sizes> linear_in(const Expr& index, const Exprs& axes) {
  Sum sum;
  sum.add(index, 1);
  Sizes factors(axes.size());
  for (const Term& term : sum.terms) {
    const auto found = std::ranges::find_if(axes, [&](const Expr& one) { return same(one, term.atom); });
    if (found == axes.end()) return std::nullopt;
    factors[found - axes.begin()] = term.factor;
  }
  factors.push_back(sum.constant);
  return factors;
}

}  // namespace bitlathe::graph
