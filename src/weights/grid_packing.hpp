// A weight's codes as the numbers of a grid's points, and their signs. kernels/quant/grids.py draws the layout.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/types/scheme.hpp"

namespace bitlathe {

// Of 16 rows and 32 columns.
std::int64_t piece_words(const PointGrid& grid);

// The words of the slab's tiles of rows.
std::vector<std::uint32_t> packed_points(const Scheme& scheme, const Slab& slab);
void unpack_points(const Scheme& scheme, std::span<const std::uint32_t> words, Slab& slab);

}  // namespace bitlathe
