#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/array.hpp"

namespace bitlathe {

using Code = std::uint16_t;

// A number format: how many bits a code has, and what each code means.
struct Format {
  // What a kernel may assume in order to decode it quickly. Any format of up to 8 bits can also be looked up.
  enum class Kind : std::uint8_t { integer, sign, floating, table, wide };

  // What the formats with block scales prescribe.
  struct Blocks {
    std::int64_t size;
    DType scales;
  };

  std::string name;
  Kind kind = Kind::integer;
  int bits = 0;
  std::vector<float> values = {};  // of each code, unless the format is wide
  float lowest = 0;                // of the values that rounding uses
  float highest = 0;

  // Kernels see an integer as its level, `code ^ flip`, and subtract `bias`. For two's complement both are the sign
  // bit:
  //
  //   int3 code   100 101 110 111 000 001 010 011
  //   level         0   1   2   3   4   5   6   7
  //   value        -4  -3  -2  -1   0   1   2   3
  int flip = 0;
  int bias = 0;

  int exponent_bits = 0;
  std::optional<Blocks> blocks = {};

  [[nodiscard]] int codes() const { return kind == Kind::wide ? 1 << bits : static_cast<int>(values.size()); }
  [[nodiscard]] float reach() const { return std::max(highest, -lowest); }
  [[nodiscard]] DType wide_dtype() const { return exponent_bits == 5 ? DType::float16 : DType::bfloat16; }
  [[nodiscard]] float decode(Code code) const;
};

// All but the codebooks, whose names spell their values.
std::span<const Format> all_formats();

// Throws an error that lists the names there are.
Format format_named(std::string_view name);

}  // namespace bitlathe
