#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <array>
#include <cmath>
#include <random>

#include "base/types/small_floats.hpp"
#include "bitlathe/bitlathe.h"
#include "bitlathe/bitlathe.hpp"
#include "generators.hpp"

namespace bitlathe {
namespace {

// Small whole numbers and scales that are powers of two, so that every sum is exact.
void check_exact_product(const std::string& device) {
  const std::int64_t bits = between(1, 8);
  const std::int64_t m = between(0, 9);
  const std::int64_t n = between(1, 20);
  const std::int64_t k = between(1, 150);
  const std::int64_t group = between(16, 130);
  const std::int64_t groups = (k + group - 1) / group;
  std::mt19937 random(k);
  std::vector<std::uint8_t> codes(n * k);
  std::vector<float> scales(n * groups);
  std::vector<std::uint16_t> x(m * k);
  std::vector<float> y(m * n);
  for (std::uint8_t& code : codes) code = random() % (1U << bits);
  for (float& scale : scales) scale = static_cast<float>(1 << random() % 3);
  for (std::uint16_t& value : x) value = to_float16(static_cast<float>(random() % 9) - 4);
  const Weight w =
      Weight::from_codes({codes.data(), DType::uint8, {n, k}}, "uint" + std::to_string(bits),
                         {.scales = ArrayView{scales.data(), DType::float32, {n, groups}}, .group_size = group})
          .to(device);
  matmul({x.data(), DType::float16, {m, k}}, w, ArrayView{y.data(), DType::float32, {m, n}});
  for (std::int64_t i = 0; i < m * n; ++i) {
    float sum = 0;
    for (std::int64_t j = 0; j < k; ++j) {
      sum += from_float16(x[i / n * k + j]) * static_cast<float>(codes[i % n * k + j]) *
             scales[i % n * groups + j / group];
    }
    RC_ASSERT(y[i] == sum);
  }
}

TEST(Matmul, IsExactOnTheCpu) {
  EXPECT_TRUE(rc::check([] { check_exact_product("cpu"); }));
}

TEST(Matmul, IsExactOnTheSimulator) {
  int left = 6;  // under the sanitizers each takes a second
  EXPECT_TRUE(rc::check([&] { left-- > 0 ? check_exact_product("sim:sm_90") : void(); }));
}

TEST(CInterface, MultipliesAndReportsErrors) {
  std::array<float, 32> a{};
  a.fill(-2);
  std::array<float, 2> y{};
  const std::array<std::int64_t, 2> shape{2, 16};
  const bl_array matrix{a.data(), BL_FLOAT32, 2, shape.data(), nullptr, nullptr};
  const bl_array x{a.data(), BL_FLOAT32, 1, &shape[1], nullptr, nullptr};
  const bl_array out{y.data(), BL_FLOAT32, 1, shape.data(), nullptr, nullptr};
  bl_weight* weight = nullptr;
  EXPECT_NE(bl_quantize(&matrix, "int99", 0, &weight), 0);
  EXPECT_TRUE(std::string_view(bl_last_error()).starts_with("there is no weight format 'int99'"));
  ASSERT_EQ(bl_quantize(&matrix, "int4", 0, &weight), 0);
  EXPECT_NE(bl_matmul(nullptr, weight, nullptr, &out, nullptr, nullptr), 0);
  EXPECT_EQ(bl_matmul(&x, weight, nullptr, &out, nullptr, nullptr), 0);
  EXPECT_EQ(y, (std::array<float, 2>{64, 64}));
  bl_weight_free(weight);
}

}  // namespace
}  // namespace bitlathe
