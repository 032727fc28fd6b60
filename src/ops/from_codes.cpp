#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/arrays.hpp"
#include "ops/packed_weight.hpp"
#include "support/error.hpp"
#include "support/integers.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"
#include "types/small_floats.hpp"

namespace bitlathe {
namespace {

constexpr std::array<std::string_view, 3> table_names{"scales", "zeros", "offsets"};

Array host_array(std::string_view name, const ArrayView& given, Stream stream) {
  if (given.dtype == DType::boolean) throw type_error("{} is bool but must hold numbers", name);
  return on_host(checked(name, given), stream);
}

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
  const auto is_value = [&](double zero) {
    return zero == std::floor(zero) && zero >= format.lowest && zero <= format.highest;
  };
  if (format.kind == Format::Kind::integer && std::ranges::all_of(values, is_value))
    return format.lowest < 0 ? DType::int8 : DType::uint8;
  return std::ranges::all_of(values, [](float zero) { return from_float16(to_float16(zero)) == zero; })
             ? DType::float16
             : DType::float32;
}

// The user's arrays, checked and on the host.
class Source {
 public:
  Source(const ArrayView& codes, std::string_view format, const CodeOptions& options)
      : scheme(make_scheme(format_named(format), codes.shape, options.group_size)), rows_(codes.shape.end()[-2]) {
    const bool wide = scheme.format.kind == Format::Kind::wide;
    if (wide ? codes.dtype != DType::uint16 && codes.dtype != scheme.format.wide_dtype()
             : codes.dtype != DType::uint8) {
      throw type_error("codes is {} but must be {}, with one bit pattern an element", name_of(codes.dtype),
                       wide ? "uint16" : "uint8");
    }
    if (options.block_rows < 1) throw value_error("block_rows is {} but must be at least 1", options.block_rows);
    scheme.block_rows = std::min(options.block_rows, rows_);
    codes_ = on_host(codes, options.stream);
    const std::array given{&options.scales, &options.zeros, &options.offsets};
    for (const Table table : all_tables) {
      if (const std::optional<ArrayView>& view = *given[table])
        add_table(table, host_array(table_names[table], *view, options.stream));
    }
    if (options.global_scale) add_global_scale(host_array("global_scale", *options.global_scale, options.stream).view);
    if (options.g_idx) add_g_idx(host_array("g_idx", *options.g_idx, options.stream).view);
  }

  [[nodiscard]] Slab slab(std::int64_t first_row, std::int64_t rows) const {
    Slab slab(scheme, rows);
    for (std::int64_t row = 0; row < rows; ++row) {
      copy_codes(first_row + row, std::span(slab.codes).subspan(row * scheme.columns, scheme.columns));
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
    Shape wanted = codes_.view.shape;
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
                        bracketed(view.shape), bracketed(codes_.view.shape), groups, bracketed(wanted));
    }
    scheme.tables[table] = stored_dtype(table, view, scheme.format);
    tables_[table] = std::move(array);
  }

  void add_global_scale(const ArrayView& view) {
    const Shape& shape = codes_.view.shape;
    Shape given = view.shape;
    while (!given.empty() && given.back() == 1) given.pop_back();
    if (given.size() >= shape.size() || !std::equal(given.begin(), given.end(), shape.begin())) {
      throw value_error("global_scale has shape {}, but must be one number, or one for each expert or row of {}",
                        bracketed(view.shape), bracketed(shape));
    }
    global_scales_ = finite_values("global_scale", view);
    rows_per_global_scale_ = element_count(shape) / scheme.columns / std::ssize(global_scales_);
    scheme.has_global_scale = true;
  }

  void add_g_idx(const ArrayView& view) {
    if (!is_integer(view.dtype)) throw type_error("g_idx is {} but must hold whole numbers", name_of(view.dtype));
    if (view.shape != Shape{scheme.columns})
      throw value_error("g_idx has shape {} but the codes have K = {}", bracketed(view.shape), scheme.columns);
    for (const float group : finite_values("g_idx", view)) {
      if (group < 0 || static_cast<double>(group) >= static_cast<double>(scheme.groups)) {
        throw value_error("g_idx[{}] is {}, but with groups of {} there are only groups 0 to {}", scheme.g_idx.size(),
                          group, scheme.group_size, scheme.groups - 1);
      }
      scheme.g_idx.push_back(static_cast<std::int32_t>(group));
    }
  }

  void copy_codes(std::int64_t row, std::span<Code> codes) const {
    const std::byte* given = row_address(codes_.view, row);
    const std::int64_t stride = codes_.view.strides.back();
    if (size_of(codes_.view.dtype) == 2) {
      for (std::int64_t column = 0; column < std::ssize(codes); ++column)
        std::memcpy(&codes[column], given + 2 * column * stride, 2);
      return;
    }
    Code largest = 0;
    for (std::int64_t column = 0; column < std::ssize(codes); ++column) {
      codes[column] = static_cast<Code>(given[column * stride]);
      largest = std::max(largest, codes[column]);
    }
    if (largest < scheme.format.codes()) return;
    const auto bad = std::ranges::find_if(codes, [&](Code code) { return code >= scheme.format.codes(); });
    throw value_error("codes{} is {}, but the bit patterns of {} are 0 to {}",
                      bracketed(index_of(codes_.view.shape, row, bad - codes.begin())), *bad, scheme.format.name,
                      scheme.format.codes() - 1);
  }

  void copy_entries(const ArrayView& table, std::int64_t row, DType dtype, std::byte* entries) const {
    const std::byte* given = row_address(table, row / rows_ * table.shape.end()[-2] + row % rows_ / scheme.block_rows);
    for (std::int64_t group = 0; group < scheme.groups; ++group) {
      const std::byte* entry = given + group * table.strides.back() * size_of(table.dtype);
      if (dtype == table.dtype) {
        std::memcpy(entries + group * size_of(dtype), entry, size_of(dtype));
      } else {
        store_number(entries + group * size_of(dtype), dtype, static_cast<float>(load_number(entry, table.dtype)));
      }
    }
  }

  std::int64_t rows_;
  Array codes_;
  std::array<Array, 3> tables_;
  std::vector<float> global_scales_;
  std::int64_t rows_per_global_scale_ = 1;
};

}  // namespace

Weight Weight::from_codes(const ArrayView& given, std::string_view format, const CodeOptions& options) {
  const ArrayView codes = checked("codes", given);
  const Source source(codes, format, options);
  return Weight(
      PackedWeight::build(codes.shape, source.scheme, device_named(codes.device),
                          [&](std::int64_t first_row, std::int64_t rows) { return source.slab(first_row, rows); }));
}

}  // namespace bitlathe
