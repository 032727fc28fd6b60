// Vector quantization, as GGUF's IQ1, IQ2 and IQ3 types have it. Each run of a row's codes is a point of a grid, and
// but for IQ1 each code has a sign of its own. So a device can hold the points' numbers in place of the codes.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/types/format.hpp"

namespace bitlathe {

// Eight codes of up to 4 bits. Byte i has code i in its lower half, and code i + 4 in its upper.
using Nibbles = std::uint32_t;

Nibbles nibbles_of(std::span<const Code, 8> codes);
void put_nibbles(Nibbles nibbles, Code* codes);

class PointGrid {
 public:
  PointGrid(std::string_view given_name, std::string_view given_format, int given_length, int given_sign_bit,
            std::vector<Nibbles> given_points);

  [[nodiscard]] int index_of(Nibbles point) const;  // -1 if it is none
  [[nodiscard]] int index_bits() const;
  [[nodiscard]] Nibbles signs_of(Nibbles codes) const { return sign_bit < 0 ? 0 : codes & 0x11111111U << sign_bit; }

  // Whether an even number of each eight codes must be negative, so that the last sign need not be stored.
  [[nodiscard]] bool has_even_signs() const { return length == 8 && index_bits() == 9; }

  // Throws unless these rows, which are counted from `first_row`, are all points.
  void check(std::span<const Code> codes, std::int64_t first_row, std::int64_t columns) const;

  std::string_view name;
  std::string_view format;  // of the codes
  int length;               // of a point: 4 or 8 codes
  int sign_bit;             // of a code, which no point has set; or -1
  std::vector<Nibbles> points;

 private:
  std::vector<std::int16_t> indices_;  // a hash table, with open addressing
};

const PointGrid* grid_named(std::string_view name);  // or null

}  // namespace bitlathe
