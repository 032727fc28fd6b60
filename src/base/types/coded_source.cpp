#include "base/types/coded_source.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "base/types/small_floats.hpp"

namespace bitlathe {
namespace {

// Every number of an array, in order.
std::vector<float> finite_values(std::string_view name, ArrayView view) {
  if (view.shape.empty()) view.shape = view.strides = {1};
  std::vector<float> values(element_count(view.shape));
  const std::int64_t width = view.shape.back();
  for (std::int64_t row = 0; row * width < std::ssize(values); ++row)
    read_row(view, row, std::span(values).subspan(row * width, width));
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); }) - values.begin();
  if (bad == std::ssize(values)) return values;
  throw value_error("{}{} is {} as a float32, but must be finite", name,
                    bracketed(index_of(view.shape, bad / width, bad % width)), values[bad]);
}

// The narrowest type that kernels read and that loses nothing.
DType stored_dtype(Table table, const ArrayView& view, const Format& format) {
  const std::vector<float> values = finite_values(table_names[table], view);
  if (table != zero_table) return is_narrow_float(view.dtype) ? view.dtype : DType::float32;
  const auto is_value = [&](float zero) {
    return zero >= format.lowest && zero <= format.highest && zero == static_cast<float>(static_cast<int>(zero));
  };
  if (format.kind == Format::Kind::integer && std::ranges::all_of(values, is_value))
    return format.lowest < 0 ? DType::int8 : DType::uint8;
  return std::ranges::all_of(values, [](float zero) { return from_float16(to_float16(zero)) == zero; })
             ? DType::float16
             : DType::float32;
}

class Coded {
 public:
  Coded(Shape shape, Scheme bare, CodeTables given, CodeReader read_codes)
      : scheme(std::move(bare)), shape_(std::move(shape)), rows_(shape_.end()[-2]), read_codes_(std::move(read_codes)) {
    if (given.block_rows < 1) throw value_error("block_rows is {} but must be at least 1", given.block_rows);
    scheme.block_rows = std::min(given.block_rows, rows_);
    for (const Table table : all_tables) {
      if (std::optional<Array>& array = given.tables[table]) add_table(table, std::move(*array));
    }
    if (given.global_scale) add_global_scale(given.global_scale->view);
    if (given.g_idx) add_g_idx(given.g_idx->view);
  }

  [[nodiscard]] Slab slab(std::int64_t first_row, std::int64_t rows) const {
    Slab slab(scheme, rows);
    read_codes_(first_row, slab.codes);
    check_codes(first_row, slab.codes);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (const Table table : all_tables) {
        if (const std::optional<DType> dtype = scheme.tables[table]) {
          copy_entries(tables_[table].view, first_row + row, *dtype,
                       &slab.tables[table][row * scheme.groups * size_of(*dtype)]);
        }
      }
      if (scheme.has_global_scale) slab.global_scales[row] = global_scales_[(first_row + row) / rows_per_global_scale_];
    }
    return slab;
  }

  Scheme scheme;

 private:
  void add_table(Table table, Array array) {
    Shape wanted = shape_;
    wanted.end()[-2] = ceil_div(rows_, scheme.block_rows);
    wanted.back() = scheme.groups;
    ArrayView& view = array.view;
    if (table == scale_table && scheme.format.blocks && view.dtype == DType::uint8)
      view.dtype = scheme.format.blocks->scales;
    if (scheme.groups == 1 && view.shape == Shape(wanted.begin(), wanted.end() - 1)) {
      view.shape.push_back(1);
      view.strides.push_back(1);
    }
    if (view.shape != wanted) {
      const std::string groups =
          scheme.groups == 1 ? "one group a row (see group_size)" : text("groups of {}", scheme.group_size);
      throw value_error("{} has shape {}, but codes of shape {} in {} need {}", table_names[table],
                        bracketed(view.shape), bracketed(shape_), groups, bracketed(wanted));
    }
    scheme.tables[table] = stored_dtype(table, view, scheme.format);
    tables_[table] = std::move(array);
  }

  void add_global_scale(const ArrayView& view) {
    Shape given = view.shape;
    while (!given.empty() && given.back() == 1) given.pop_back();
    if (given.size() >= shape_.size() || !std::equal(given.begin(), given.end(), shape_.begin())) {
      throw value_error("global_scale has shape {}, but must be one number, or one for each expert or row of {}",
                        bracketed(view.shape), bracketed(shape_));
    }
    global_scales_ = finite_values("global_scale", view);
    rows_per_global_scale_ = element_count(shape_) / scheme.columns / std::ssize(global_scales_);
    scheme.has_global_scale = true;
  }

  void add_g_idx(const ArrayView& view) {
    if (!is_integer(view.dtype)) throw type_error("g_idx is {} but must hold whole numbers", name_of(view.dtype));
    if (view.shape != Shape{scheme.columns})
      throw value_error("g_idx has shape {} but the codes have K = {}", bracketed(view.shape), scheme.columns);
    std::vector<std::int32_t> groups;
    for (const float group : finite_values("g_idx", view)) {
      if (group < 0 || static_cast<double>(group) >= static_cast<double>(scheme.groups)) {
        throw value_error("g_idx[{}] is {}, but with groups of {} there are only groups 0 to {}", groups.size(), group,
                          scheme.group_size, scheme.groups - 1);
      }
      groups.push_back(static_cast<std::int32_t>(group));
    }
    scheme.set_g_idx(std::move(groups));
  }

  void check_codes(std::int64_t first_row, std::span<const Code> codes) const {
    Code largest = 0;
    for (const Code code : codes) largest = std::max(largest, code);
    if (largest < scheme.format.codes()) return;
    const auto bad =
        std::ranges::find_if(codes, [&](Code code) { return code >= scheme.format.codes(); }) - codes.begin();
    throw value_error("codes{} is {}, but the bit patterns of {} are 0 to {}",
                      bracketed(index_of(shape_, first_row + bad / scheme.columns, bad % scheme.columns)), codes[bad],
                      scheme.format.name, scheme.format.codes() - 1);
  }

  void copy_entries(const ArrayView& table, std::int64_t row, DType dtype, std::byte* entries) const {
    const std::byte* given = row_address(table, row / rows_ * table.shape.end()[-2] + row % rows_ / scheme.block_rows);
    const std::int64_t size = size_of(dtype);
    const std::int64_t stride = table.strides.back() * size_of(table.dtype);
    for (std::int64_t group = 0; group < scheme.groups; ++group, given += stride, entries += size) {
      if (dtype == table.dtype) {
        std::memcpy(entries, given, size);
      } else {
        store_number(entries, dtype, static_cast<float>(load_number(given, table.dtype)));
      }
    }
  }

  Shape shape_;
  std::int64_t rows_;
  CodeReader read_codes_;
  std::array<Array, 3> tables_;
  std::vector<float> global_scales_;
  std::int64_t rows_per_global_scale_ = 1;
};

}  // namespace

WeightSource coded_source(const Shape& shape, Scheme scheme, CodeTables tables, CodeReader read_codes) {
  const auto coded = std::make_shared<const Coded>(shape, std::move(scheme), std::move(tables), std::move(read_codes));
  return {shape, coded->scheme,
          [coded](std::int64_t first_row, std::int64_t rows) { return coded->slab(first_row, rows); }};
}

}  // namespace bitlathe
