// The shapes that one plan serves: a range for each variable, and the guards that planning has met. See size.hpp.
#pragma once

#include <set>

#include "graph/polynomial.hpp"
#include "graph/size.hpp"

namespace bitlathe::graph {

class Segment;

struct Interval {
  double low;
  double high;
};

// A polynomial that is no constant.
struct Symbol {
  Segment* segment;
  const Polynomial* polynomial;
  std::int64_t number;
  Interval range;
};

// The values that share a plan with this one: up to the next power of two. 0 and 1 change what a graph is, and so
// stand alone.
Interval bucket_of(std::int64_t value);

class Segment {
 public:
  enum class Relation : std::uint8_t { zero, not_zero, not_negative };

  // Each number with a granule is that times a variable. One with a granule of 0 is fixed.
  Segment(const Shape& numbers, const Shape& granules);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }  // for those numbers

  // Nothing, if such numbers lie outside.
  [[nodiscard]] std::optional<Point> locate(const Shape& numbers) const;

  // Where guards say that a variable is a sum of others, as a mask's length is of the past's and the tokens', that sum
  // takes its place, and all guards are dropped. Returns whether planning should start again.
  bool eliminate_variables();

  // What Size is made of.
  static Segment& of(const Size& a, const Size& b) { return *(a.is_fixed() ? b : a).symbol_->segment; }
  static Polynomial polynomial_of(const Size& size);
  Size size_of(const Polynomial& polynomial);
  Size unknown(Interval range, const std::function<std::int64_t(const Point&)>& function);
  Size quotient(const Size& a, const Size& b);
  void require(const Size& size, Relation relation) { guards_.emplace(size.symbol_->polynomial, relation); }

  [[nodiscard]] const Point& hints() const { return hints_; }

 private:
  struct Unknown {
    std::function<std::int64_t(const Shape& numbers, const Point& earlier)> value;
    Interval range;
  };

  [[nodiscard]] std::optional<std::pair<int, Polynomial>> solved(const Polynomial& zero) const;

  Sizes sizes_;
  std::vector<Unknown> unknowns_;  // the variables, and then what is computed from those
  std::size_t variable_count_ = 0;
  Point hints_;
  std::map<Polynomial, Symbol> symbols_;
  std::int64_t next_number_ = 0;
  std::map<std::pair<Polynomial, Polynomial>, Size> quotients_;
  std::set<std::pair<const Polynomial*, Relation>> guards_;
};

}  // namespace bitlathe::graph
