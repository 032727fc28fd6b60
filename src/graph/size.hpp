// Sizes that are not known until a run.
//
// A plan is made for one set of shapes, but a size that may vary is a polynomial too:
//
//   past = 100, tokens = 3      past + tokens is 103 now, and `v0 + v1` at any run
//   if (past + tokens > 64)     true now, so the plan gets the guard `v0 + v1 - 65 >= 0`
//
// So code that plans reads as if sizes were numbers, and its plan serves all shapes that would have led it the same
// way. Those are its Segment. A heuristic asks for `hint` or `most`, which add no guard.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bitlathe/array.hpp"

namespace bitlathe::graph {

struct Symbol;

using Point = std::vector<std::int64_t>;  // one run's place in a segment

class Size {
 public:
  Size(std::int64_t value = 0) : hint_(value) {}  // NOLINT(*-explicit-*)

  [[nodiscard]] bool is_fixed() const { return symbol_ == nullptr; }
  [[nodiscard]] std::int64_t hint() const { return hint_; }  // for the shapes that are being planned
  [[nodiscard]] std::int64_t pinned() const;                 // the same, and the plan serves no other
  [[nodiscard]] std::int64_t least() const;                  // over the segment
  [[nodiscard]] std::int64_t most() const;
  [[nodiscard]] std::int64_t at(const Point& point) const;

  // Equal for identical sizes of one segment.
  [[nodiscard]] std::pair<bool, std::int64_t> identity() const;

  // A size of this one's segment, which is no polynomial. This one must not be fixed.
  [[nodiscard]] Size derive(const std::function<std::int64_t(const Point&)>& function) const;

  Size operator-() const { return Size(0) - *this; }
  Size& operator+=(const Size& other) { return *this = *this + other; }
  Size& operator-=(const Size& other) { return *this = *this - other; }
  Size& operator*=(const Size& other) { return *this = *this * other; }

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);  // throws if it does not fit
  friend Size operator/(const Size& a, const Size& b);  // rounds down
  friend Size operator%(const Size& a, const Size& b) { return a - a / b * b; }

  friend bool operator==(const Size& a, const Size& b);
  friend bool operator<=(const Size& a, const Size& b);
  friend bool operator>=(const Size& a, const Size& b) { return b <= a; }
  friend bool operator<(const Size& a, const Size& b) { return !(b <= a); }
  friend bool operator>(const Size& a, const Size& b) { return !(a <= b); }

  // If that holds for any values of the variables.
  friend std::optional<Size> exact_quotient(const Size& a, const Size& b);
  friend Size common_factor(const Size& a, const Size& b);  // not always the greatest

 private:
  friend class Segment;

  std::int64_t hint_;
  const Symbol* symbol_ = nullptr;
};

using Sizes = std::vector<Size>;

// These are for what is only a chance to simplify: false promises nothing, and so does not narrow the segment.
inline bool identical(const Size& a, const Size& b) { return a.identity() == b.identity(); }
bool identical(const Sizes& a, const Sizes& b);
inline bool surely_at_most(const Size& a, const Size& b) { return a.hint() <= b.hint() && a <= b; }
inline bool surely_divides(const Size& divisor, const Size& a) { return exact_quotient(a, divisor).has_value(); }

inline Size divided_up(const Size& a, const Size& b) { return (a + b - 1) / b; }
Size count_of(const Sizes& shape);
Sizes dense_strides(const Sizes& shape);

inline Sizes sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }
bool are_fixed(const Sizes& sizes);
Shape hints_of(const Sizes& sizes);
Shape pinned(const Sizes& sizes);
Shape values_at(const Sizes& sizes, const Point& point);
std::string bracketed(const Sizes& sizes);

}  // namespace bitlathe::graph

template <>
struct fmt::formatter<bitlathe::graph::Size> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const bitlathe::graph::Size& size, format_context& context) {
    return std::ranges::copy(std::to_string(size.hint()), context.out()).out;
  }
};
