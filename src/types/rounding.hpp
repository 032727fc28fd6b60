#pragma once

#include <cstdint>
#include <span>

#include "types/scheme.hpp"

namespace bitlathe {

// Gives the scheme the tables that `round_row` fills: scales, and whole zeros if the format has no negative values.
void add_rounding_tables(Scheme& scheme, DType scale_dtype);

// Fills one row of the slab with the codes nearest to `values`, which are finite. Each group gets the finest grid
// that holds 0 and reaches both of its extremes, so no value is off by more than half a step and zeros stay zeros.
// Returns false if a step is too large or too small for the scales' type.
bool round_row(const Scheme& scheme, std::span<const float> values, Slab& slab, std::int64_t row);

}  // namespace bitlathe
