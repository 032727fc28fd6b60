// A weight from codes and the arrays that give them their values.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "base/types/weight_source.hpp"

namespace bitlathe {

inline constexpr std::array<std::string_view, 3> table_names{"scales", "zeros", "offsets"};

// Host arrays, shaped as CodeOptions says.
struct CodeTables {
  std::array<std::optional<Array>, 3> tables = {};
  std::int64_t block_rows = 1;
  std::optional<Array> global_scale = {};
  std::optional<Array> g_idx = {};
};

// Fills whole rows of codes, as WeightSource::slab is asked for them.
using CodeReader = std::function<void(std::int64_t first_row, std::span<Code> codes)>;

// `scheme` has no tables yet. The arrays are checked now, and the codes as they are read.
WeightSource coded_source(const Shape& shape, Scheme scheme, CodeTables tables, CodeReader read_codes);

}  // namespace bitlathe
