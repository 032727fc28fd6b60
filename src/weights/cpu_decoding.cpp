#include "weights/cpu_decoding.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

namespace bitlathe {
namespace {

using Kind = Format::Kind;

// The largest unit of which every value is a whole multiple that fits an int8. Failing that, the values may be rounded
// to such multiples, if that moves none by more than a sixteenth of the smallest gap between two, or to zero.
std::optional<double> unit_of(const Format& format) {
  const auto largest_error = [&](double unit) {
    double error = 0;
    for (const double value : format.values) error = std::max(error, std::abs(value - std::round(value / unit) * unit));
    return error;
  };
  if (!std::isnormal(format.reach() / 127)) return std::nullopt;
  for (int top = 1; top <= 127; ++top) {
    if (largest_error(static_cast<double>(format.reach()) / top) == 0) return static_cast<double>(format.reach()) / top;
  }
  std::vector<float> values = format.values;
  values.push_back(0);
  std::ranges::sort(values);
  const double unit = format.reach() / 127.0;
  const auto too_close = [limit = 16 * largest_error(unit)](double a, double b) { return a != b && b - a < limit; };
  return std::ranges::adjacent_find(values, too_close) == values.end() ? std::optional(unit) : std::nullopt;
}

}  // namespace

CpuDecoding decoding_to_floats(const Format& format, bool finite) {
  if (format.kind == Kind::integer) return {.bias = static_cast<double>(format.bias)};
  if (format.kind == Kind::wide)
    return {format.wide_dtype() == DType::float16 ? CpuDecoder::float16 : CpuDecoder::bfloat16};
  if (format.bits <= 4) return {CpuDecoder::short_table};
  return {format.kind == Kind::floating && finite ? CpuDecoder::floating : CpuDecoder::listed};
}

std::optional<CpuDecoding> decoding_to_levels(const Format& format) {
  if (format.kind == Kind::sign) return CpuDecoding{.bias = 0.5, .unit = 2, .level_bits = 1};
  if (format.kind == Kind::integer) {
    const int centre = format.bits > 4 ? 1 << (format.bits - 1) : format.bias;
    return CpuDecoding{.bias = static_cast<double>(format.bias), .level_bits = format.bits, .centre = centre};
  }
  const std::optional<double> unit = format.bits <= 4 ? unit_of(format) : std::nullopt;
  if (!unit) return std::nullopt;
  const bool is_small = format.reach() / *unit < 16;
  const int centre = is_small ? 16 : 128;
  CpuDecoding decoding{CpuDecoder::short_table, static_cast<double>(centre), *unit, is_small ? 5 : 8, centre};
  for (std::size_t i = 0; i < decoding.levels.size(); ++i) {
    const double value = i % 16 < format.values.size() ? format.values[i % 16] : 0;
    decoding.levels[i] = static_cast<std::uint8_t>(std::lround(value / *unit) + centre);
  }
  return decoding;
}

// Without VNNI, x86 sums each half of a step in 16 bits, which hold 16 products of 2^4 and 127, or 8 of 2^5 and 127.
// Arm takes only signed bytes.
int digits_of(const Target& target, int level_bits, std::int64_t step) {
  const bool in_halves = target.has("avx2") && !target.has("avxvnni") && !target.has("avx512");
  return level_bits > (in_halves ? (step == 16 ? 6 : 5) : target.has("neon") ? 7 : 8) ? 2 : 1;
}

}  // namespace bitlathe
