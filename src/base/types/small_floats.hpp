// Floats narrower than float32, as bit patterns. Widening is exact; narrowing rounds to nearest even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

namespace bitlathe {

// The bits, without a sign, of the nearest float that has `mantissa_bits` and whose least normal number is `least`.
// Nothing here branches, so loops over it vectorize.
inline std::int32_t narrow_magnitude(std::int32_t magnitude, int mantissa_bits, float least) {
  const int dropped = 23 - mantissa_bits;
  const auto border = std::bit_cast<std::int32_t>(least);
  const std::int32_t shifter = border + (dropped << 23);  // beside it, a float32's last place is one subnormal step
  const float shifted = std::bit_cast<float>(std::min(magnitude, border)) + std::bit_cast<float>(shifter);
  const std::int32_t above = std::max(magnitude - border, 0);
  const std::int32_t is_odd = (above + (1 << 23)) >> dropped & 1;
  return std::bit_cast<std::int32_t>(shifted) - shifter + ((above + (1 << (dropped - 1)) - 1 + is_odd) >> dropped);
}

inline std::int32_t magnitude_of(float value) { return std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF; }

inline float from_float16(std::uint16_t bits) {
  constexpr std::int32_t border = 0x0400;  // of the subnormals
  const std::int32_t magnitude = bits & 0x7FFF;
  const float subnormal = static_cast<float>(std::min(magnitude, border)) * 0x1p-24F;
  const std::int32_t finite = std::bit_cast<std::int32_t>(subnormal) + (std::max(magnitude - border, 0) << 13);
  return std::bit_cast<float>((bits & 0x8000) << 16 | finite | (magnitude >= 0x7C00 ? 0x7F800000 : 0));
}

inline std::uint16_t to_float16(float value) {
  const std::int32_t magnitude = magnitude_of(value);
  const std::int32_t sign = std::bit_cast<std::int32_t>(value) >> 16 & 0x8000;
  const std::int32_t rounded = sign | std::min(narrow_magnitude(magnitude, 10, 0x1p-14F), 0x7C00);
  return (rounded | (magnitude > 0x7F800000 ? 0x7FFF : 0)) & (magnitude > 0x7F800000 ? 0x7FFF : 0xFFFF);
}

inline float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

inline std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FFF;
  return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

inline float from_e4m3(std::uint8_t bits) {
  if ((bits & 0x7FU) == 0x7FU) return std::numeric_limits<float>::quiet_NaN();
  return from_float16(((bits & 0x80U) << 8) | ((bits & 0x7FU) << 7)) * 256.0F;
}

inline float from_e8m0(std::uint8_t bits) {
  if (bits == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{bits} << 23);
}

}  // namespace bitlathe
