// Each format on the CPU against float64. It uses no test library, so that it can be cross-compiled.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>

#include "base/support/text.hpp"
#include "base/types/format.hpp"
#include "base/types/small_floats.hpp"
#include "bitlathe/bitlathe.hpp"
#include "runtime/device.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t n = 19;
constexpr std::int64_t k = 200;

// x is whole numbers that reach 127 in each step, so rounding it to int8 changes nothing.
bool is_right(const Weight& w, const float* values, std::int64_t m, std::optional<Activations> activations) {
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
    if (!(std::abs(y[i] - sum) <= 2e-6 * reach) || narrow[i] != to_float16(y[i])) return false;
  }
  return true;
}

// Beside an int8 x, the values of nf4 are 127ths of their group's largest.
void round_to_bytes(std::span<float> values, std::int64_t group) {
  for (std::int64_t first = 0; first < n * k; first += std::min(group, k - first % k)) {
    const std::span members = values.subspan(first, std::min(group, k - first % k));
    const float step = std::abs(std::ranges::max(members, {}, [](float value) { return std::abs(value); })) / 127;
    for (float& value : members) value = std::round(value / step) * step;
  }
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
      std::vector<float> as_bytes(values, values + n * k);
      if (format.name == "nf4") round_to_bytes(as_bytes, group);
      for (const std::int64_t m : {1, 5, 130}) {
        if (m > 5 && (group == 16 || !format.name.ends_with('4'))) continue;  // the panels differ little by format
        if (is_right(w, values, m, std::nullopt) && is_right(w, as_bytes.data(), m, Activations::int8)) continue;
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
