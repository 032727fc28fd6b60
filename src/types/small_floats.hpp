// Floats narrower than float32, as bit patterns. Widening is exact; narrowing rounds to nearest even.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace bitlathe {

inline float from_float16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = (bits & 0x7FFFU) << 13;
  if (magnitude >= 0x7C00U << 13) return std::bit_cast<float>(sign | magnitude | 0x7F800000U);
  if (magnitude < 0x0400U << 13) return static_cast<float>(bits & 0x3FFU) * (sign != 0 ? -0x1p-24F : 0x1p-24F);
  return std::bit_cast<float>(sign | (magnitude + (112U << 23)));
}

inline std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16) & 0x8000U;
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return 0x7FFF;
  if (magnitude >= 0x47800000U) return sign | 0x7C00U;
  if (magnitude < 0x38800000U) {  // subnormal: beside 0.5, a float32's last place is worth 2^-24
    return sign | (std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU);
  }
  return sign | ((magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13);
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
