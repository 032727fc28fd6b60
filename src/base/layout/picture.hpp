// Pictures of layouts, as SVG text.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/layout/layout.hpp"
#include "base/layout/spread.hpp"

namespace bitlathe {

inline constexpr std::int64_t most_pictured_cells = 1 << 16;
inline constexpr std::int64_t most_pictured_inputs = 1 << 20;

struct Cell {
  std::string label = {};
  std::optional<std::int64_t> colour = {};  // numbers that are close look far apart; none leaves the cell white
};

// A grid with numbered rows and columns. The title and the labels may have several lines, and any characters.
std::string picture(std::string_view title, std::int64_t rows, std::int64_t columns,
                    const std::function<Cell(std::int64_t row, std::int64_t column)>& cell_at);

// A cell for each output position, which lists the inputs that go there. The last output runs across and the others
// down; an only output wraps at 32. The colour follows the input called "thread" or "lane", or else the first.
std::string picture(const Layout& layout);

// A cell for each element of a tile, with the first thread that holds it and its place among that thread's own.
std::string picture(const Spread& spread, std::span<const std::int64_t> shape);

}  // namespace bitlathe
