#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/types/scheme.hpp"

namespace bitlathe {

// NaN if any value is.
float largest_magnitude(std::span<const float> values);

// Those that rounding to its format fills. `scale_dtype` is for the formats that prescribe none.
void add_tables(Scheme& scheme, DType scale_dtype);

// Picks the scales and codes of groups of finite values.
class Rounder {
 public:
  // Gives the scheme its tables. Only a format with a second level of scales needs `largest`, the largest magnitude in
  // the whole weight. One that `searches` tries several grids for each group, and keeps the one with the least squared
  // error.
  Rounder(Scheme& scheme, DType scale_dtype, float largest, bool searches);

  // Returns false if a step is too large or too small for the scales' type.
  bool round_row(std::span<const float> values, Slab& slab, std::int64_t row) const;

 private:
  struct Grid {
    double step;
    double zero = 0;
    double offset = 0;
  };

  [[nodiscard]] Grid ideal_grid(std::span<const float> values) const;
  [[nodiscard]] Grid best_grid(std::span<const float> values, Grid ideal, Code* codes) const;
  float store_step(std::byte* entry, double step) const;
  void round_group(std::span<const float> values, Grid grid, Code* codes) const;

  const Scheme* scheme_;
  DType scale_dtype_;
  bool searches_;
  float global_scale_ = 1;
  std::vector<Code> ascending_;  // a table's codes, by value
  std::vector<float> borders_;   // halfway between their values
};

}  // namespace bitlathe
