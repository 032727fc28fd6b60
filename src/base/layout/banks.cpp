#include "base/layout/banks.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"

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

// Lanes are served in groups that ask for one line's worth of bytes.
BankTurns bank_turns(std::span<const std::int64_t> addresses, int access_size) {
  const std::size_t lanes_at_once = line_size / std::clamp(access_size, bank_size, line_size);
  BankTurns turns;
  for (std::size_t first = 0; first < addresses.size(); first += lanes_at_once) {
    std::array<std::set<std::int64_t>, banks> words;
    for (const std::int64_t address : addresses.subspan(first, std::min(lanes_at_once, addresses.size() - first))) {
      for (std::int64_t word = address / bank_size; address >= 0 && word * bank_size < address + access_size; ++word)
        words[word % banks].insert(word);
    }
    const std::int64_t busiest = std::ssize(*std::ranges::max_element(words, {}, &std::set<std::int64_t>::size));
    turns.taken += busiest;
    turns.least += std::min<std::int64_t>(busiest, ceil_div(access_size, line_size));
  }
  return turns;
}

int bank_conflicts(const Layout& access, int element_size, int access_size) {
  if (access.outputs().size() != 1 || !is_power_of_two(access_size) || access_size > chunk_size) {
    throw value_error(
        "bank conflicts are counted for a layout with one output and accesses of 1, 2, 4, 8 or 16 bytes, "
        "not for {} and {} bytes",
        access.to_string(), access_size);
  }
  const int lane_input = access.input_named("lane");
  std::vector<std::int64_t> addresses;
  for (Layout::Index index(access.inputs().size()); index[lane_input] < access.inputs()[lane_input].size();
       ++index[lane_input])
    addresses.push_back(access.apply(index)[0] * element_size);
  const BankTurns turns = bank_turns(addresses, access_size);
  return static_cast<int>(turns.taken - turns.least);
}

}  // namespace bitlathe
