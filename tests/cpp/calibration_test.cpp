#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <random>
#include <string_view>

#include "calibration/allocation.hpp"
#include "calibration/error_feedback.hpp"
#include "calibration/ladders.hpp"
#include "generators.hpp"

namespace bitlathe::calibration {
namespace {

// On the host, where bfloat16 holds each number.
struct Dense {
  Dense(std::int64_t given_rows, std::int64_t given_columns, unsigned seed)
      : rows(given_rows), columns(given_columns), values(rows * columns) {
    std::mt19937 random(seed);
    for (float& value : values) value = std::round(std::normal_distribution<float>()(random) * 16) / 16;
  }

  float& operator()(std::int64_t row, std::int64_t column) { return values[row * columns + column]; }
  ArrayView view() { return {values.data(), DType::float32, {rows, columns}, {columns, 1}}; }

  [[nodiscard]] Array on(Algebra& algebra, DType dtype = DType::float32) const {
    Array array = algebra.empty(dtype, {rows, columns});
    algebra.mix({reshaped(algebra.uploaded(values).view, {rows, columns})}, array.view);
    return array;
  }

  std::int64_t rows;
  std::int64_t columns;
  std::vector<float> values;
};

double sum_to(std::int64_t count, const auto& term) {
  double sum = 0;
  for (std::int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

class Calibration : public testing::TestWithParam<const char*> {
 protected:
  Algebra algebra{device_named(GetParam())};
  std::int64_t panels = std::string_view(GetParam()) == "cpu" ? 3 : 2;  // the sanitized simulator is slow
};

TEST_P(Calibration, ProductsAreExactOnSmallNumbers) {
  Dense a(70, 32, 1);
  Dense b(70, 160, 2);
  Dense c(32, 160, 3);
  const Array result = c.on(algebra);
  algebra.add_product(a.on(algebra, algebra.operand_dtype()).view, b.on(algebra, algebra.operand_dtype()).view,
                      result.view, -2);
  const std::vector<float> found = algebra.downloaded(result.view);
  for (std::int64_t i = 0; i < std::ssize(found); ++i)
    ASSERT_EQ(found[i],
              c.values[i] - 2 * sum_to(a.rows, [&](auto k) { return a(k, i / c.columns) * b(k, i % c.columns); }));
}

TEST_P(Calibration, CholeskyGivesTheMatrixBack) {
  const std::int64_t size = panels * panel;
  Dense x(2 * size, size, 1);
  Dense given(size, size + 32, 2);
  for (std::int64_t i = 0; i < size * size; ++i)
    given(i / size, i % size) =
        static_cast<float>(sum_to(x.rows, [&](auto k) { return x(k, i / size) * x(k, i % size); }));
  const Array matrix = given.on(algebra);
  const std::vector<float> pivots = algebra.downloaded(algebra.cholesky(matrix.view).view);
  Dense found = given;
  found.values = algebra.downloaded(matrix.view);
  for (std::int64_t i = 0; i < size; ++i) found(i, i) = pivots[i];
  for (std::int64_t i = 0; i < size; ++i) {
    for (std::int64_t j = i; j < given.columns; ++j)
      ASSERT_NEAR(sum_to(i + 1, [&](auto k) { return found(i, k) * (j < size ? found(j, k) : found(k, j)); }),
                  given(i, j), 1e-3);
  }
}

TEST_P(Calibration, Divergences) {
  Dense p(2, 1100, 1);
  Dense q(2, 1100, 2);
  const std::vector<float> found = algebra.divergences(p.on(algebra).view, q.on(algebra).view);
  for (const int row : {0, 1}) {
    const double of_p = std::log(sum_to(p.columns, [&](auto i) { return std::exp(p(row, i)); }));
    const double of_q = std::log(sum_to(p.columns, [&](auto i) { return std::exp(q(row, i)); }));
    EXPECT_NEAR(
        found[row],
        sum_to(p.columns, [&](auto i) { return std::exp(p(row, i) - of_p) * (p(row, i) - of_p - q(row, i) + of_q); }),
        1e-4);
  }
}

// With H = L @ L.T, each column must be the level that is nearest to its weight plus what the later ones feed back.
TEST_P(Calibration, EachCodeIsTheNearestToItsTarget) {
  Dense x(24, panels * panel - 24, 1);
  const std::int64_t group = x.columns * 2 / 3;
  for (std::int64_t i = 0; i < std::ssize(x.values); ++i) x.values[i] = x.values[i] / 4 + x(i / x.columns, 0);
  const auto statistics = [&] {
    Statistics gathered(algebra, x.columns);
    gathered.add({x.on(algebra).view});
    return gathered;
  };
  const Factor factor = statistics().factor({}).value_or(Factor());
  const std::vector<float> lower = algebra.downloaded(factor.lower.view);
  const std::vector<float> pivots = algebra.downloaded(factor.pivots.view);

  Dense w(3, x.columns, 2);
  for (const char* format : {"uint3", "nf4"}) {
    const Matrix matrix{.name = "", .module = "", .entry = {"", "", {}, {w.view(), nullptr}}};
    const WeightSource weight =
        rounded(algebra, {w.view()}, one_format(format_named(format), group)(matrix)[0], statistics());
    const Slab slab = weight.slab(0, w.rows);
    std::vector<float> values(w.columns);
    for (std::int64_t i = 0; i < std::ssize(w.values); ++i) {
      const auto [row, k] = std::div(i, w.columns);
      decode_row(weight.scheme, slab, row, values);
      double target = w(row, k);
      for (std::int64_t j = k + 1; j < w.columns; ++j)
        target += (w(row, j) - values[j]) * lower[j * pivots.size() + k] / pivots[k];
      const RowTables tables(weight.scheme, slab, row);
      for (const float level : weight.scheme.format.values)
        ASSERT_LE(std::abs(values[k] - target),
                  std::abs((level - tables.zeros[k / group]) * tables.scales[k / group] - target) + 1e-4);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, Calibration, testing::Values("cpu", "sim:sm_90"));

RC_GTEST_PROP(Allocation, StaysInItsBudgetAndLeavesNoStepThatFits, ()) {
  std::vector<std::vector<Rung>> ladders(between(1, 12));
  double budget = static_cast<double>(between(0, 3000));
  for (std::vector<Rung>& ladder : ladders) {
    const auto size = static_cast<double>(between(1, 200));
    const auto loss = static_cast<double>(between(1, 1000));
    for (int bits = 1; bits <= 5; ++bits) ladder.push_back({size * bits, std::ldexp(loss, -2 * bits)});
    budget += size;
  }
  const std::vector<std::size_t> rungs = allocate(ladders, budget);
  for (std::size_t i = 0; i < rungs.size(); ++i) budget -= ladders[i][rungs[i]].size;
  RC_ASSERT(budget >= 0);
  for (std::size_t i = 0; i < rungs.size(); ++i) RC_ASSERT(rungs[i] == 4U || ladders[i][0].size > budget);
}

TEST(Allocation, ALargeStepIsNotCrowdedOutBySmallOnes) {
  const std::vector<std::vector<Rung>> ladders{{{100, 50}, {200, 0}}, {{1, 1}, {2, 0}}};
  EXPECT_EQ(allocate(ladders, 201), (std::vector<std::size_t>{1, 0}));
}

}  // namespace
}  // namespace bitlathe::calibration
