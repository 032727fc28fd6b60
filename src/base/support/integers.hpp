#pragma once

#include <bit>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace bitlathe {

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr std::int64_t round_up(std::int64_t value, std::int64_t step) { return ceil_div(value, step) * step; }
constexpr bool is_power_of_two(std::int64_t value) { return value > 0 && (value & (value - 1)) == 0; }
constexpr int exact_log2(std::int64_t power_of_two) {
  return std::countr_zero(static_cast<std::uint64_t>(power_of_two));
}

// The whole of `digits` as a number, or nothing.
inline std::optional<std::int64_t> parse_integer(std::string_view digits, int base = 10) {
  std::int64_t value = 0;
  const auto [stop, status] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (status != std::errc() || stop != digits.end()) return std::nullopt;
  return value;
}

}  // namespace bitlathe
