#include "layout/banks.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "support/error.hpp"
#include "support/integers.hpp"

namespace bitlathe {
namespace {

constexpr int banks = 32;
constexpr int bank_size = 4;
constexpr int chunk_size = 16;
constexpr int line_size = banks * bank_size;

}  // namespace

Layout swizzled(std::int64_t rows, std::int64_t columns, int element_size) {
  if (rows < 1 || !is_power_of_two(columns) || std::max(rows, columns) > 1 << 20) {
    throw value_error("cannot swizzle {} x {}: rows must be positive and columns a power of two, up to 2^20", rows,
                      columns);
  }
  const std::int64_t atom_rows = rows & -rows;
  const std::int64_t line = line_size / element_size;
  Layout::Input row{"row", {}};
  Layout::Input column{"column", {}};
  for (std::int64_t step = 1; step < columns; step *= 2) column.bases.push_back({step});
  for (std::int64_t step = 1; step < atom_rows; step *= 2) {
    // Short rows share a line of banks; only the bits that count lines need to move a chunk.
    const std::int64_t moved = step * std::min(columns, line) / line * (chunk_size / element_size);
    row.bases.push_back({step * columns | (moved < std::min(columns, line) ? moved : 0)});
  }
  return Layout({row, column}, {{"offset", atom_rows * columns}}).repeat("row", "offset", rows / atom_rows);
}

int bank_conflicts(const Layout& access, int element_size, int access_size) {
  if (access.outputs().size() != 1 || !is_power_of_two(access_size) || access_size > chunk_size) {
    throw value_error(
        "bank conflicts are counted for a layout with one output and accesses of 1, 2, 4, 8 or 16 bytes, "
        "not for {} and {} bytes",
        access.to_string(), access_size);
  }
  const int lane_input = access.input_named("lane");
  const std::int64_t lanes = access.inputs()[lane_input].size();
  const int lanes_at_once = line_size / std::max(access_size, bank_size);
  int extra_turns = 0;
  Layout::Index index(access.inputs().size());
  for (std::int64_t first = 0; first < lanes; first += lanes_at_once) {
    std::array<std::set<std::int64_t>, banks> words;
    for (index[lane_input] = first; index[lane_input] < std::min(first + lanes_at_once, lanes); ++index[lane_input]) {
      const std::int64_t address = access.apply(index)[0] * element_size;
      for (std::int64_t word = address / bank_size; word * bank_size < address + access_size; ++word) {
        words[word % banks].insert(word);
      }
    }
    extra_turns += static_cast<int>(std::ranges::max(words, {}, &std::set<std::int64_t>::size).size()) - 1;
  }
  return extra_turns;
}

}  // namespace bitlathe
