#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <array>
#include <cmath>

#include "bitlathe/bitlathe.hpp"
#include "generators.hpp"
#include "graph/arena.hpp"
#include "graph/fold.hpp"
#include "graph/segment.hpp"

namespace bitlathe::graph {
namespace {

// An index in its normal form, and the same in plain arithmetic.
struct Twin {
  Expr expr;
  std::function<std::int64_t(const Shape&)> at;
};

Twin random_index(const Exprs& axes, int depth) {
  const std::int64_t n = between(1, 12);
  if (depth == 0) return {axes[n % 2], [=](const Shape& point) { return point[n % 2]; }};
  const Twin a = random_index(axes, depth - 1);
  const auto below = [=](const Shape& point) {
    return std::llround(std::floor(static_cast<double>(a.at(point)) / static_cast<double>(n)));
  };
  switch (between(0, 4)) {
    case 0: return {quotient(a.expr, n), below};
    case 1: return {remainder(a.expr, n), [=](const Shape& point) { return a.at(point) - n * below(point); }};
    case 2:
      return {clamped(a.expr, n), [=](const Shape& point) { return std::clamp<std::int64_t>(a.at(point), 0, n - 1); }};
    case 3: return {quotient(a.expr, n) * whole(n) + remainder(a.expr, n), a.at};
    default: break;
  }
  const Twin b = random_index(axes, depth - 1);
  const Shape factors{between(-3, 12), between(-1, 2), between(-5, 5)};
  return {weighted_sum({a.expr, b.expr}, sizes_of(factors), factors[2]),
          [=](const Shape& point) { return a.at(point) * factors[0] + b.at(point) * factors[1] + factors[2]; }};
}

TEST(Indices, KeepTheirValuesAndTheirRangesWhenSimplified) {
  EXPECT_TRUE(rc::check([] {
    for (int attempt = 0; attempt < 5; ++attempt) {
      const Shape shape{between(1, 13), between(1, 13)};
      const Twin index = random_index(axes_of(sizes_of(shape)), 4);
      const Array values = fold(index.expr, sizes_of(shape), DType::int64);
      for (std::int64_t i = 0; i < shape[0] * shape[1]; ++i) {
        const std::int64_t expected = index.at({i / shape[1], i % shape[1]});
        RC_ASSERT(static_cast<const std::int64_t*>(values.view.data)[i] == expected);
        RC_ASSERT(index.expr->low.hint() <= expected && expected <= index.expr->high.hint());
      }
    }
  }));
}

// Arithmetic and comparisons that the seed chooses.
Size random_size(const Sizes& given, std::uint64_t& seed, int depth) {
  const auto draw = [&](std::int64_t count) {
    return static_cast<std::int64_t>((seed = seed * 48271 % 2147483647) % count);
  };
  if (depth == 0) return draw(3) == 0 ? Size(draw(12) - 3) : given[draw(2)];
  const Size a = random_size(given, seed, depth - 1);
  const Size b = random_size(given, seed, depth - 1);
  const std::int64_t choice = draw(7);
  if (choice < 3) return choice == 0 ? a + b : choice == 1 ? a - b : a * b;
  if (choice < 5) return b == 0 ? a : choice == 3 ? a / b : a % b;
  return choice == 5 ? std::min(a, b) : a == b ? 1 : a;
}

TEST(Sizes, HaveTheirValuesThroughoutTheirSegment) {
  EXPECT_TRUE(rc::check([] {
    const std::uint64_t start = between(1, 1 << 30);
    const auto size_for = [&](const Sizes& given) {
      std::uint64_t seed = start;
      return random_size(given, seed, 3);
    };
    const Shape planned{between(2, 32), between(2, 32)};
    Segment segment(planned, {1, 1});
    const Size size = size_for(segment.sizes());
    RC_ASSERT(segment.locate(planned).has_value());
    for (std::int64_t i = 0; i < 32 * 32; ++i) {
      const Shape numbers{1 + i / 32, 1 + i % 32};
      const std::optional<Point> point = segment.locate(numbers);
      if (!point) continue;
      const std::int64_t expected = size_for(sizes_of(numbers)).hint();
      RC_ASSERT(size.at(*point) == expected);
      RC_ASSERT(size.least() <= expected && expected <= size.most());
    }
  }));
}

TEST(Indices, AReshapeAndItsInverseCancel) {
  const Sizes heads{2, 7, 12, 64};
  const Sizes rows{14, 768};
  const Exprs index = axes_of(rows);
  EXPECT_TRUE(std::ranges::equal(digits(flat(digits(flat(index, rows), heads), heads), rows), index, same));
}

TEST(Arena, LeasesThatMeetInTimeDoNotMeetInMemory) {
  EXPECT_TRUE(rc::check([] {
    std::vector<LiveRange> live_ranges;
    for (int i = 0; i < 20; ++i) {
      const auto first = static_cast<int>(between(0, 9));
      live_ranges.push_back({between(0, 2000), first, first + static_cast<int>(between(0, 4))});
    }
    const std::int64_t size = place_live_ranges(live_ranges);
    for (const LiveRange& a : live_ranges) {
      RC_ASSERT(a.offset + a.size <= size);
      for (const LiveRange& b : live_ranges)
        RC_ASSERT(&a == &b || a.last < b.first || b.last < a.first || a.offset + a.size <= b.offset ||
                  b.offset + b.size <= a.offset);
    }
  }));
}

TEST(Einsum, MultipliesArraysAndWeights) {
  for (const char* device : {"cpu", "sim:sm_90"}) {
    std::array<float, 6> x{1, 2, 3, 4, 5, 6};
    std::array<std::uint8_t, 6> codes{1, 0, 2, 0, 1, 3};
    const ArrayView rows{x.data(), DType::float32, {2, 3}};
    const Weight w = Weight::from_codes({codes.data(), DType::uint8, {2, 3}}, "uint2").to(device);
    const Array y = bitlathe::einsum("jk,ik,il->lj", {w, rows, rows});
    const std::span values(static_cast<const float*>(y.view.data), 6);
    EXPECT_EQ(std::vector(values.begin(), values.end()), (std::vector<float>{71, 103, 94, 137, 117, 171}));
  }
}

}  // namespace
}  // namespace bitlathe::graph
