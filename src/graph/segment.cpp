#include "graph/segment.hpp"

#include <bit>
#include <cmath>
#include <limits>

namespace bitlathe::graph {
namespace {

constexpr std::int64_t smallest_bucket = 8;
constexpr Interval anything{-std::numeric_limits<double>::infinity(), std::numeric_limits<double>::infinity()};

template <typename Combine>
Interval corners(Interval a, Interval b, const Combine& combine) {
  const auto [low, high] =
      std::minmax({combine(a.low, b.low), combine(a.low, b.high), combine(a.high, b.low), combine(a.high, b.high)});
  return {low, high};
}

Interval range_of(const Size& size) { return {static_cast<double>(size.least()), static_cast<double>(size.most())}; }

}  // namespace

Interval bucket_of(std::int64_t value) {
  if (value < 2) return {static_cast<double>(value), static_cast<double>(value)};
  const auto high = static_cast<double>(std::bit_ceil<std::uint64_t>(std::max(value, smallest_bucket)));
  return {value <= smallest_bucket ? 2 : high / 2 + 1, high};
}

Segment::Segment(const Shape& numbers, const Shape& granules) {
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const std::int64_t granule = granules[i];
    if (granule == 0) {
      sizes_.emplace_back(numbers[i]);
      continue;
    }
    const auto [low, high] = bucket_of(numbers[i]);
    unknowns_.push_back({[i, granule](const Shape& given, const Point&) { return given[i] / granule; },
                         {std::ceil(low / static_cast<double>(granule)), high / static_cast<double>(granule)}});
    hints_.push_back(numbers[i] / granule);
    sizes_.push_back(size_of({{{static_cast<int>(variable_count_++)}, granule}}));
  }
}

std::optional<Point> Segment::locate(const Shape& numbers) const {
  Point point;
  point.reserve(unknowns_.size());
  for (const auto& [value, range] : unknowns_) {
    const auto found = static_cast<double>(point.emplace_back(value(numbers, point)));
    if (found < range.low || found > range.high) return std::nullopt;
  }
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (sizes_[i].at(point) != numbers[i]) return std::nullopt;
  }
  for (const auto& [polynomial, relation] : guards_) {
    const std::int64_t value = evaluate(*polynomial, point);
    if (relation == Relation::not_negative ? value < 0 : (value == 0) != (relation == Relation::zero))
      return std::nullopt;
  }
  return point;
}

// For the largest variable, which is the one that is a sum.
std::optional<std::pair<int, Polynomial>> Segment::solved(const Polynomial& zero) const {
  std::optional<int> chosen;
  for (const auto& [monomial, coefficient] : zero) {
    if (monomial.empty()) continue;
    if (monomial.size() > 1 || std::cmp_greater_equal(monomial[0], variable_count_)) return std::nullopt;
    if (std::abs(coefficient) == 1 && (!chosen || hints_[monomial[0]] >= hints_[*chosen])) chosen = monomial[0];
  }
  if (!chosen || zero.size() - zero.count({}) < 2) return std::nullopt;
  Polynomial value{{{*chosen}, 1}};
  add_product(value, zero, constant_polynomial(-zero.at({*chosen})));
  return std::pair(*chosen, value);
}

bool Segment::eliminate_variables() {
  std::set<Polynomial> zeros;  // in an order that no address decides
  for (const auto& [polynomial, relation] : guards_) {
    if (relation == Relation::zero && solved(*polynomial)) zeros.insert(*polynomial);
  }
  if (zeros.empty()) return false;
  std::vector<std::pair<int, Polynomial>> solutions;
  const auto reduced = [&](Polynomial polynomial) {
    for (const auto& [variable, value] : solutions) polynomial = substituted(polynomial, variable, value);
    return polynomial;
  };
  for (const Polynomial& zero : zeros) {
    if (const auto solution = solved(reduced(zero)))
      unknowns_[solutions.emplace_back(*solution).first].range = anything;
  }
  std::vector<Polynomial> polynomials;
  for (const Size& size : sizes_) polynomials.push_back(reduced(polynomial_of(size)));
  unknowns_.resize(variable_count_);
  hints_.resize(variable_count_);
  guards_.clear();
  quotients_.clear();
  symbols_.clear();
  std::ranges::transform(polynomials, sizes_.begin(), std::bind_front(&Segment::size_of, this));
  return true;
}

Polynomial Segment::polynomial_of(const Size& size) {
  return size.is_fixed() ? constant_polynomial(size.hint()) : *size.symbol_->polynomial;
}

Size Segment::size_of(const Polynomial& polynomial) {
  Size size = evaluate(polynomial, hints_);
  if (polynomial.size() == polynomial.count({})) return size;
  const auto [entry, is_new] = symbols_.try_emplace(polynomial);
  size.symbol_ = &entry->second;
  if (!is_new) return size;
  Interval range{0, 0};
  for (const auto& [monomial, coefficient] : polynomial) {
    Interval term{static_cast<double>(coefficient), static_cast<double>(coefficient)};
    for (const int unknown : monomial) term = corners(term, unknowns_[unknown].range, std::multiplies());
    range = {range.low + term.low, range.high + term.high};
  }
  entry->second = {this, &entry->first, next_number_++, range};
  return size;
}

Size Segment::unknown(Interval range, const std::function<std::int64_t(const Point&)>& function) {
  unknowns_.push_back({[function](const Shape&, const Point& earlier) { return function(earlier); }, range});
  hints_.push_back(function(hints_));
  return range.low == range.high ? hints_.back() : size_of({{{static_cast<int>(hints_.size()) - 1}, 1}});
}

// `b` is guarded to be positive.
Size Segment::quotient(const Size& a, const Size& b) {
  const auto [entry, is_new] = quotients_.try_emplace({polynomial_of(a), polynomial_of(b)});
  if (!is_new) return entry->second;
  const Interval divisors{std::max(range_of(b).low, 1.0), range_of(b).high};
  const Interval range = corners(range_of(a), divisors, [](double x, double y) { return std::floor(x / y); });
  const auto function = [a, b](const Point& at) { return (Size(a.at(at)) / std::max(b.at(at), {1})).hint(); };
  return entry->second = unknown(range, function);
}

}  // namespace bitlathe::graph
