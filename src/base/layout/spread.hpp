// How a tile lies in the registers of a block's threads.
//
// The index along each axis is a number with mixed digits. A digit is either part of the thread's index, or tells apart
// the thread's own elements. The accumulator of `mma`, 16 x 8 over 32 lanes, from the lowest digit up:
//
//   row     8 of thread / 4, 2 own          column   2 own, 4 of thread / 1
//
// Unlike a Layout it has each axis apart, so a reduction drops an axis and a transpose swaps two. Threads that differ
// in no digit hold copies, and digits may reach past the extent. What it cannot express: a swizzle.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace bitlathe {

class Layout;

class Spread {
 public:
  struct Digit {
    std::int64_t count = 1;
    std::int64_t place = 0;  // the digit is `thread / place % count`; or, with 0, the thread has every value of it
    bool operator==(const Digit&) const = default;
  };
  using Axis = std::vector<Digit>;

  explicit Spread(const std::vector<Axis>& axes);

  // Neighbouring threads get neighbouring runs of the last axis, of up to `run` elements.
  static Spread blocked(std::span<const std::int64_t> shape, std::int64_t threads, std::int64_t run);

  // From a layout with the inputs "thread" and "register", each of whose bits is one bit of an axis.
  static Spread of(const Layout& layout, std::span<const std::int64_t> shape, std::int64_t threads);

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }
  [[nodiscard]] std::int64_t local_count() const;  // elements in each thread
  [[nodiscard]] std::int64_t distinct_threads() const;

  // The first thread that holds an element, and its row-major index among that thread's elements.
  struct Holder {
    std::int64_t thread = 0;
    std::int64_t local = 0;
  };
  [[nodiscard]] Holder holder_of(std::span<const std::int64_t> index) const;

  // The spread whose axes are these of this one. -1 stands for an axis of extent 1.
  [[nodiscard]] Spread picked(std::span<const int> axes) const;

  [[nodiscard]] std::string to_string() const;
  bool operator==(const Spread&) const = default;

 private:
  std::vector<Axis> axes_;
};

}  // namespace bitlathe
