#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace bitlathe {

// A number format: how many bits a code has, and what each code means.
//
// Kernels never see a format's name. They see levels, `code ^ flip`, which count up from the lowest value, and
// subtract `bias`. For two's complement both are the sign bit:
//
//   int3 code   100 101 110 111 000 001 010 011
//   level         0   1   2   3   4   5   6   7
//   value        -4  -3  -2  -1   0   1   2   3
struct Format {
  std::string name;
  int bits = 0;
  int flip = 0;
  int bias = 0;

  [[nodiscard]] int levels() const { return 1 << bits; }
  [[nodiscard]] int lowest() const { return -bias; }
  [[nodiscard]] int highest() const { return levels() - 1 - bias; }
  [[nodiscard]] float decode(std::uint8_t code) const { return static_cast<float>((code ^ flip) - bias); }
  [[nodiscard]] std::uint8_t encode(int value) const { return static_cast<std::uint8_t>((value + bias) ^ flip); }
};

std::span<const Format> all_formats();

// Throws an error that lists the names there are.
const Format& format_named(std::string_view name);

}  // namespace bitlathe
