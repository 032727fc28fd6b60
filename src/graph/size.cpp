#include "graph/size.hpp"

#include <numeric>

#include "base/support/error.hpp"
#include "graph/segment.hpp"

namespace bitlathe::graph {
namespace {

Size combination(const Size& a, const Size& b, std::int64_t factor) {
  Polynomial sum = Segment::polynomial_of(a);
  add_product(sum, Segment::polynomial_of(b), constant_polynomial(factor));
  return Segment::of(a, b).size_of(sum);
}

std::int64_t saturated(double bound) { return static_cast<std::int64_t>(std::clamp(bound, -0x1p62, 0x1p62)); }

}  // namespace

std::int64_t Size::pinned() const {
  if (!is_fixed()) symbol_->segment->require(*this - hint_, Segment::Relation::zero);
  return hint_;
}

std::int64_t Size::least() const { return is_fixed() ? hint_ : saturated(symbol_->range.low); }
std::int64_t Size::most() const { return is_fixed() ? hint_ : saturated(symbol_->range.high); }
std::int64_t Size::at(const Point& point) const { return is_fixed() ? hint_ : evaluate(*symbol_->polynomial, point); }

std::pair<bool, std::int64_t> Size::identity() const { return {is_fixed(), is_fixed() ? hint_ : symbol_->number}; }

Size Size::derive(const std::function<std::int64_t(const Point&)>& function) const {
  return symbol_->segment->unknown(bucket_of(function(symbol_->segment->hints())), function);
}

Size operator+(const Size& a, const Size& b) {
  return a.is_fixed() && b.is_fixed() ? a.hint_ + b.hint_ : identical(b, 0) ? a : combination(a, b, 1);
}

Size operator-(const Size& a, const Size& b) {
  return a.is_fixed() && b.is_fixed() ? a.hint_ - b.hint_ : combination(a, b, -1);
}

Size operator*(const Size& a, const Size& b) {
  const std::int64_t hint = product(a.hint_, b.hint_);
  if (a.is_fixed() && b.is_fixed()) return hint;
  if (identical(a, 1) || identical(b, 1)) return identical(a, 1) ? b : a;
  Polynomial result;
  add_product(result, Segment::polynomial_of(a), Segment::polynomial_of(b));
  return Segment::of(a, b).size_of(result);
}

Size operator/(const Size& a, const Size& b) {
  if (b == 0) throw value_error("a size of {} is divided by 0", a);
  if (b < 0) return -a / -b;
  if (a.is_fixed() && b.is_fixed()) return a.hint_ / b.hint_ - (a.hint_ % b.hint_ < 0 ? 1 : 0);
  Segment& segment = Segment::of(a, b);
  auto [quotient, remainder] = long_division(Segment::polynomial_of(a), Segment::polynomial_of(b));
  Size even = segment.size_of(quotient);
  Size rest = segment.size_of(remainder);
  if (b.is_fixed() && remainder.contains({})) {
    const Size whole = remainder.at({}) / b;
    even += whole;
    rest -= whole * b;
  }
  if (rest.is_fixed() && surely_at_most(rest.hint_ < 0 ? -rest : rest + 1, b)) return even - (rest.hint_ < 0 ? 1 : 0);
  return even + segment.quotient(rest, b);
}

bool operator==(const Size& a, const Size& b) {
  if (identical(a, b) || a.most() < b.least() || b.most() < a.least()) return a.hint_ == b.hint_;
  if (const Size difference = a - b; !difference.is_fixed() && difference.least() <= 0 && difference.most() >= 0)
    Segment::of(a, b).require(difference, a.hint_ == b.hint_ ? Segment::Relation::zero : Segment::Relation::not_zero);
  return a.hint_ == b.hint_;
}

bool operator<=(const Size& a, const Size& b) {
  if (a.most() <= b.least() || b.most() < a.least()) return a.hint_ <= b.hint_;
  if (const Size margin = a.hint_ <= b.hint_ ? b - a : a - b - 1; margin.least() < 0)
    Segment::of(a, b).require(margin, Segment::Relation::not_negative);
  return a.hint_ <= b.hint_;
}

std::optional<Size> exact_quotient(const Size& a, const Size& b) {
  if (b.hint_ == 0 || a.hint_ % b.hint_ != 0) return std::nullopt;
  if (a.is_fixed() && b.is_fixed()) return a.hint_ / b.hint_;
  const auto [quotient, rest] = long_division(Segment::polynomial_of(a), Segment::polynomial_of(b));
  return rest.empty() ? std::optional(Segment::of(a, b).size_of(quotient)) : std::nullopt;
}

Size common_factor(const Size& a, const Size& b) {
  if (a.is_fixed() && b.is_fixed()) return std::gcd(a.hint_, b.hint_);
  if (surely_divides(a, b) && surely_at_most(1, a)) return a;
  std::int64_t content = 0;
  for (const Size& size : {a, b}) {
    for (const auto& [monomial, coefficient] : Segment::polynomial_of(size)) content = std::gcd(content, coefficient);
  }
  return content;
}

bool identical(const Sizes& a, const Sizes& b) {
  return std::ranges::equal(a, b, {}, &Size::identity, &Size::identity);
}

Size count_of(const Sizes& shape) { return std::accumulate(shape.begin(), shape.end(), Size(1), std::multiplies()); }

Sizes dense_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

bool are_fixed(const Sizes& sizes) { return std::ranges::all_of(sizes, &Size::is_fixed); }

Shape hints_of(const Sizes& sizes) {
  Shape hints(sizes.size());
  std::ranges::transform(sizes, hints.begin(), &Size::hint);
  return hints;
}

Shape pinned(const Sizes& sizes) {
  std::ranges::for_each(sizes, &Size::pinned);
  return hints_of(sizes);
}

Shape values_at(const Sizes& sizes, const Point& point) {
  Shape values(sizes.size());
  std::ranges::transform(sizes, values.begin(), [&](const Size& size) { return size.at(point); });
  return values;
}

std::string bracketed(const Sizes& sizes) { return bitlathe::bracketed(hints_of(sizes)); }

}  // namespace bitlathe::graph
