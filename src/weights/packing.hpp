// Where a weight's codes and tables lie on a device. kernels/quant/packing.py and kernels/quant/scale_blocks.py read
// the same order.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/types/scheme.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe {

inline constexpr std::int64_t tile_rows = 16;
inline constexpr std::int64_t longest_int32_sum = 1 << 16;

// Columns are put in the order of their groups, and each group is padded to a multiple of 16, so that kernels see
// only whole steps. For the usual groups this moves nothing.
struct Packing {
  static constexpr std::int64_t whole_row = 1 << 30;

  Packing(const Scheme& scheme, const Target& target);

  // For each packed column, the one that goes there, or -1.
  [[nodiscard]] std::vector<std::int32_t> source_columns(const Scheme& scheme) const;

  [[nodiscard]] std::int64_t columns() const { return k_tiles * tile_columns; }

  // Whether a row has one scale block, and its sum of 8-bit products fits an int32.
  [[nodiscard]] bool has_short_sums() const { return span == whole_row && columns() <= longest_int32_sum; }

  const PointGrid* grid;  // if its points stand in for the codes, which only the CPU and CUDA can expand
  std::int64_t bits;      // of a code, once it is expanded
  std::int64_t tile_columns;
  std::int64_t tile_words;
  std::int64_t k_tiles = 0;
  std::int64_t span = 0;        // columns that have one scale: it divides a tile, or a tile divides it
  std::int64_t block_span = 0;  // for each scale block, which is more only with two levels
  bool reordered = false;
  std::vector<std::int32_t> scale_block_groups;   // the group whose tables each scale block holds, or -1
  std::array<std::int64_t, 3> table_starts = {};  // bytes into a scale block
  std::int64_t sub_scales_start = 0;
  std::int64_t scale_block_size = 0;
};

}  // namespace bitlathe
