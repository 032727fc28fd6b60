// Each format on the CPU against float64. It uses no test library, so that it can be cross-compiled.
#include <cmath>
#include <iostream>
#include <random>

#include "bitlathe/bitlathe.hpp"
#include "runtime/device.hpp"
#include "support/text.hpp"
#include "types/format.hpp"
#include "types/small_floats.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t n = 19;
constexpr std::int64_t k = 200;

// x is whole numbers that reach 127 in each step, so rounding it to int8 changes nothing.
bool is_right(const Weight& w, const float* values, std::int64_t m, std::optional<Activations> activations,
              double tolerance) {
  std::mt19937 random(m);
  std::vector<std::uint16_t> x(m * k);
  for (std::int64_t i = 0; i < m * k; ++i)
    x[i] = to_float16(i % k % 16 == 0 ? 127 : static_cast<float>(random() % 255) - 127);
  std::vector<float> y(m * n);
  std::vector<std::uint16_t> narrow(m * n);
  matmul({x.data(), DType::float16, {m, k}}, w, ArrayView{y.data(), DType::float32, {m, n}},
         {.activations = activations});
  matmul({x.data(), DType::float16, {m, k}}, w, ArrayView{narrow.data(), DType::float16, {m, n}},
         {.activations = activations});
  for (std::int64_t i = 0; i < m * n; ++i) {
    double sum = 0;
    double reach = 0;
    for (std::int64_t j = 0; j < k; ++j) {
      const double product = static_cast<double>(from_float16(x[i / n * k + j])) * values[i % n * k + j];
      sum += product;
      reach += std::abs(product);
    }
    if (!(std::abs(y[i] - sum) <= tolerance * reach) || narrow[i] != to_float16(y[i])) return false;
  }
  return true;
}

int count_failures() {
  std::mt19937 random(all_formats().size());
  std::normal_distribution<float> normal;
  std::vector<float> a(n * k);
  for (float& value : a) value = normal(random);
  int failures = 0;
  for (const Format& format : all_formats()) {
    for (const std::int64_t group : {16, 96}) {
      const Weight w =
          quantize({a.data(), DType::float32, {n, k}}, format.name, format.blocks ? format.blocks->size : group);
      const Array dense = w.dequantize();
      const auto* values = static_cast<const float*>(dense.view.data);
      for (const std::int64_t m : {1, 5}) {
        const double for_levels = format.name == "nf4" ? 4e-3 : 2e-6;  // its values are rounded to bytes
        if (is_right(w, values, m, std::nullopt, 2e-6) && is_right(w, values, m, Activations::int8, for_levels))
          continue;
        std::cout << text("{} in groups of {} is wrong at M = {}\n", format.name, group, m);
        ++failures;
      }
    }
  }
  return failures;
}

}  // namespace
}  // namespace bitlathe

int main() try {
  const int failures = bitlathe::count_failures();
  std::cout << bitlathe::text("{}: {} failures\n", bitlathe::device_named("cpu").facts.target.name, failures);
  return failures > 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
