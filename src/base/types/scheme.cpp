#include "base/types/scheme.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {
namespace {

std::vector<float> table_row(const Scheme& scheme, const Slab& slab, Table table, std::int64_t row, float if_absent) {
  std::vector<float> entries(scheme.groups, if_absent);
  if (const std::optional<DType> dtype = scheme.tables[table]) {
    for (std::int64_t group = 0; group < scheme.groups; ++group) {
      const std::byte* entry = &slab.tables[table][(row * scheme.groups + group) * size_of(*dtype)];
      entries[group] = static_cast<float>(load_number(entry, *dtype));
    }
  }
  return entries;
}

}  // namespace

int Scheme::entry_size(Table table) const {
  const std::optional<DType> dtype = tables[table];
  return dtype ? size_of(*dtype) : 0;
}

void Scheme::set_g_idx(std::vector<std::int32_t> of_columns) {
  g_idx.clear();
  bool is_plain = groups == ceil_div(columns, group_size);
  for (std::int64_t column = 0; column < columns; ++column) is_plain &= of_columns[column] == group_of(column);
  if (!is_plain) g_idx = std::move(of_columns);
}

void check_weight_shape(const Shape& shape) {
  if (shape.size() != 2 && shape.size() != 3) {
    throw value_error("a weight has shape [N, K] or [E, N, K], but this array has shape {}", bracketed(shape));
  }
  if (std::ranges::min(shape) < 1 || std::ranges::max(shape) > max_weight_extent) {
    throw value_error("each extent of a weight must be between 1 and {}, but this array has shape {}",
                      max_weight_extent, bracketed(shape));
  }
}

Scheme make_scheme(const Format& format, const Shape& shape, std::optional<std::int64_t> group_size) {
  check_weight_shape(shape);
  if (format.blocks && group_size && group_size != usual_group_size && group_size != format.blocks->size) {
    throw value_error("group_size is {}, but {} has groups of {}; leave it out", *group_size, format.name,
                      format.blocks->size);
  }
  if (group_size == usual_group_size) group_size = 128;
  if (format.blocks) group_size = format.blocks->size;
  if (group_size && *group_size < min_group_size) {
    throw value_error("group_size is {} but must be at least {}, or None for one group a row", *group_size,
                      min_group_size);
  }
  const std::int64_t columns = shape.back();
  const std::int64_t size = std::min(group_size.value_or(columns), columns);
  return {.format = format, .columns = columns, .group_size = size, .groups = ceil_div(columns, size)};
}

Scheme make_stored_scheme(const Format& format, const Shape& shape, std::int64_t group_size) {
  check_weight_shape(shape);
  return make_scheme(format, shape, group_size >= shape.back() ? std::nullopt : std::optional(group_size));
}

Slab::Slab(const Scheme& scheme, std::int64_t row_count)
    : rows(row_count),
      codes(rows * scheme.columns),
      global_scales(scheme.has_global_scale ? rows : 0),
      sub_codes(rows * scheme.sub_blocks()) {
  for (const Table table : all_tables) tables[table].resize(rows * scheme.groups * scheme.entry_size(table));
}

RowTables::RowTables(const Scheme& scheme, const Slab& slab, std::int64_t row)
    : scales(table_row(scheme, slab, scale_table, row, 1)),
      zeros(table_row(scheme, slab, zero_table, row, 0)),
      offsets(table_row(scheme, slab, offset_table, row, 0)),
      global_scale(scheme.has_global_scale ? slab.global_scales[row] : 1) {
  const auto [size, bits, bias] = scheme.sub_scales;
  for (std::vector<float>* table : {&scales, &zeros, &offsets})
    table->resize(std::max(scheme.groups, scheme.sub_blocks()));
  for (std::int64_t i = scheme.sub_blocks() - 1; i >= 0; --i) {
    const Code code = slab.sub_codes[row * scheme.sub_blocks() + i];
    scales[i] = scales[i * size / scheme.group_size] * static_cast<float>((code & ((1 << bits) - 1)) - bias);
    offsets[i] = offsets[i * size / scheme.group_size] * static_cast<float>(code >> bits);
  }
}

void decode_row(const Scheme& scheme, const Slab& slab, std::int64_t row, std::span<float> values) {
  const auto [scales, zeros, offsets, global_scale] = RowTables(scheme, slab, row);
  for (std::int64_t column = 0; column < scheme.columns; ++column) {
    const std::int64_t group = scheme.sub_scales ? column / scheme.sub_scales.size : scheme.group_of(column);
    const float decoded = scheme.format.decode(slab.codes[row * scheme.columns + column]);
    values[column] = (decoded - zeros[group]) * scales[group] * global_scale + offsets[group];
  }
}

}  // namespace bitlathe
