#include "types/rounding.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "types/dtype.hpp"

namespace bitlathe {
namespace {

struct Extremes {
  double low;   // at most 0
  double high;  // at least 0
};

// Compares bit patterns, because compilers vectorize integer reductions and not float ones. As signed integers
// positive floats keep their order; as unsigned ones, negative floats grow with their magnitude.
Extremes extremes_of(std::span<const float> values) {
  std::int32_t high = 0;
  std::uint32_t low = 0x80000000U;
  for (const float value : values) {
    high = std::max(high, std::bit_cast<std::int32_t>(value));
    low = std::max(low, std::bit_cast<std::uint32_t>(value));
  }
  return {std::bit_cast<float>(low), std::bit_cast<float>(high)};
}

// Two's complement has one more negative value than positive ones. A negative step gives it to the positive side.
double finest_step(const Format& format, Extremes range) {
  if (format.lowest() == 0) return (range.high - range.low) / format.highest();
  const double upright = std::max(range.high / format.highest(), range.low / format.lowest());
  const double mirrored = std::max(range.high / -format.lowest(), -range.low / format.highest());
  return mirrored < upright ? -mirrored : upright;
}

// Stores the 16-bit float next to `step` that is no nearer to zero, and returns it.
float store_step(std::byte* entry, DType dtype, double step) {
  std::uint16_t bits = 0;
  store_number(&bits, dtype, step);
  if (std::abs(load_number(&bits, dtype)) < std::abs(step)) ++bits;
  std::memcpy(entry, &bits, sizeof bits);
  return static_cast<float>(load_number(&bits, dtype));
}

void round_group(const Format& format, std::span<const float> values, float step, int zero, std::uint8_t* codes) {
  constexpr float shifter = 0x1.8p23F;  // adding it leaves the nearest whole number in the low bits
  const float divisor = step == 0 ? 1 : step;
  const int shift = zero + format.bias - std::bit_cast<std::int32_t>(shifter);
  const int top = format.levels() - 1;
  const int flip = format.flip;
  for (const float value : values) {
    const int level = std::bit_cast<std::int32_t>(value / divisor + shifter) + shift;
    *codes++ = static_cast<std::uint8_t>(std::min(std::max(level, 0), top) ^ flip);
  }
}

}  // namespace

void add_rounding_tables(Scheme& scheme, DType scale_dtype) {
  scheme.tables[scale_table] = scale_dtype;
  if (scheme.format.lowest() == 0) scheme.tables[zero_table] = DType::uint8;
}

bool round_row(const Scheme& scheme, std::span<const float> values, Slab& slab, std::int64_t row) {
  const DType scale_dtype = scheme.tables[scale_table].value_or(DType::float16);
  for (std::int64_t group = 0; group < scheme.groups; ++group) {
    const std::int64_t first = group * scheme.group_size;
    const auto members = values.subspan(first, std::min(scheme.group_size, scheme.columns - first));
    const std::int64_t entry = row * scheme.groups + group;
    const Extremes range = extremes_of(members);
    const double wanted = finest_step(scheme.format, range);
    const float step = store_step(&slab.tables[scale_table][entry * size_of(scale_dtype)], scale_dtype, wanted);
    const bool too_coarse = scale_dtype == DType::float16 && std::abs(step) > std::abs(wanted) * (1 + 1.0 / 128);
    const double reach = std::max(range.high, -range.low) + std::abs(step) / 2;
    if (too_coarse || reach > std::numeric_limits<float>::max()) return false;
    int zero = 0;
    if (scheme.tables[zero_table]) {
      zero = step == 0 ? 0 : static_cast<int>(std::lrint(-range.low / step));
      slab.tables[zero_table][entry] = static_cast<std::byte>(zero);
    }
    round_group(scheme.format, members, step, zero, &slab.codes[row * scheme.columns + first]);
  }
  return true;
}

}  // namespace bitlathe
