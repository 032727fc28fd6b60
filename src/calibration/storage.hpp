// What a scheme can store, in the terms of kernels/calibration/rounding.py, and the way from those back to a slab.
#pragma once

#include <span>

#include "base/types/scheme.hpp"

namespace bitlathe::calibration {

// Whole multiples of a unit, with so many bits after their leading one.
struct Ruler {
  std::int64_t mantissa_bits;
  double lowest;
  double highest;
};

// What the kernels leave for a run of rows. Each table has a line of `pitch` numbers for each group or super-block:
// first all those of the scales, and then those of the offsets.
struct RoundedRows {
  std::vector<std::uint8_t> places;  // [rows, padded columns]: of each weight's level
  std::vector<float> tables;
  std::vector<float> units;
  std::int64_t pitch;
};

struct Storage {
  enum class Shift : std::uint8_t { none, offsets, zero_points };

  explicit Storage(const Scheme& given);

  [[nodiscard]] Slab slab_of(const RoundedRows& rounded, std::int64_t first_row, std::int64_t count) const;

  Scheme scheme;
  std::vector<Code> codes;    // from the lowest value
  std::vector<float> levels;  // their values
  Shift shift;
  std::int64_t super_block;  // columns that have one unit
  Ruler scales;              // and offsets, whose sign is dropped
  Ruler units;               // as multiples of the next
  double finest_unit;
  double unit_share = 0;                         // of a super-block's largest scale
  std::vector<std::array<float, 3>> candidates;  // factors of a group's lowest value, of its highest, and of its scale

 private:
  void fill_tables(Slab& slab, std::int64_t row, const RoundedRows& rounded, std::int64_t lane) const;
};

}  // namespace bitlathe::calibration
