#include "weights/packing.hpp"

#include <numeric>

#include "base/support/integers.hpp"
#include "weights/grid_packing.hpp"

namespace bitlathe {
namespace {

// The first packed column of each group, and then the end of the last.
std::vector<std::int64_t> group_starts(const Scheme& scheme) {
  std::vector<std::int64_t> starts(scheme.groups + 1);
  for (std::int64_t column = 0; column < scheme.columns; ++column) ++starts[scheme.group_of(column) + 1];
  for (std::int64_t group = 0; group < scheme.groups;
       ++group) {  // an empty group keeps a scale block, so its tables survive
    starts[group + 1] = starts[group] + round_up(std::max<std::int64_t>(starts[group + 1], 1), min_group_size);
  }
  return starts;
}

}  // namespace

Packing::Packing(const Scheme& scheme, const Target& target)
    : grid(target.family == Family::cpu || target.has("sm_80") ? scheme.grid : nullptr),
      bits(grid != nullptr ? 4 : scheme.format.bits),
      tile_columns(target.has("sm_80") || target.has("mfma") ? 128 : 32),
      tile_words(tile_columns / 32 * (grid != nullptr ? piece_words(*grid) : tile_rows * bits)) {
  const std::vector<std::int64_t> starts = group_starts(scheme);
  k_tiles = ceil_div(starts.back(), tile_columns);
  for (std::int64_t group = 1; group < scheme.groups; ++group) span = std::gcd(span, starts[group]);
  if (span % tile_columns != 0) span = std::gcd(span, tile_columns);
  if (span == 0) span = whole_row;
  block_span = scheme.sub_scales ? SubScales::super_block : span;
  if (scheme.sub_scales) span = scheme.sub_scales.size;

  scale_block_groups.assign(ceil_div(columns(), block_span), -1);
  for (std::int32_t group = 0; group < scheme.groups; ++group) {
    std::fill(scale_block_groups.begin() + starts[group] / block_span,
              scale_block_groups.begin() + ceil_div(starts[group + 1], block_span), group);
  }
  for (const Table table : all_tables) {
    table_starts[table] = scale_block_size;
    scale_block_size += tile_rows * scheme.entry_size(table);
  }
  sub_scales_start = scale_block_size;
  scale_block_size += tile_rows * round_up(block_span / span * scheme.sub_code_bits(), 32) / 8;
  const std::vector<std::int32_t> sources = source_columns(scheme);
  for (std::int64_t column = 0; column < scheme.columns; ++column) reordered |= sources[column] != column;
}

std::vector<std::int32_t> Packing::source_columns(const Scheme& scheme) const {
  std::vector<std::int64_t> next = group_starts(scheme);
  std::vector<std::int32_t> sources(columns(), -1);
  for (std::int32_t column = 0; column < scheme.columns; ++column) sources[next[scheme.group_of(column)]++] = column;
  return sources;
}

}  // namespace bitlathe
