#include "checkpoints/layer.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/bit_stream.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::checkpoints {

std::int64_t grid_extent(const Settings& setting) {
  const std::int64_t extent = setting.integer();
  if (extent < 1 && extent != -1) throw setting.refusal("it must be positive, or -1");
  return extent == -1 ? Grid::all : std::min(extent, Grid::all);
}

Grid block_of(const Settings& setting) {
  if (setting.is_string()) {  // as in "128x128"
    const std::string word = setting.word();
    const std::int64_t rows = parse_integer(word.substr(0, word.find('x'))).value_or(0);
    const std::int64_t columns = parse_integer(word.substr(word.find('x') + 1)).value_or(0);
    if (std::min(rows, columns) < 1) throw setting.refusal("it must be the rows and the columns of a block");
    return {std::min(rows, Grid::all), std::min(columns, Grid::all)};
  }
  const std::vector<Settings> extents = setting.items();
  if (extents.size() != 2) throw setting.refusal("it must be the rows and the columns of a block");
  return {grid_extent(extents[0]), grid_extent(extents[1])};
}

const Array& Layer::tensor(std::string_view name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw value_error("its tensor {} is missing", name);
  if (element_count(found->second.array.view.shape) == 0) throw value_error("{} is empty", name);
  used.emplace(name);
  return found->second.array;
}

const Array& Layer::tensor(std::string_view name, DType dtype, std::size_t rank) const {
  const Array& array = tensor(name);
  if (array.view.dtype == dtype && array.view.shape.size() == rank) return array;
  throw value_error("{} is {} of shape {}, but must be {} with {} axes", name, name_of(array.view.dtype),
                    bracketed(array.view.shape), name_of(dtype), rank);
}

const Array& Layer::shaped(std::string_view name, DType dtype, const Shape& shape) const {
  const Array& array = tensor(name);
  if (array.view.dtype == dtype && array.view.shape == shape) return array;
  throw value_error("{} is {} of shape {}, but the other tensors{} call for {} of shape {}", name,
                    name_of(array.view.dtype), bracketed(array.view.shape), config ? " and the config" : "",
                    name_of(dtype), bracketed(shape));
}

const Array& Layer::floats(std::string_view name) const {
  const Array& array = tensor(name);
  if (!is_float(array.view.dtype)) throw value_error("{} is {} but must hold floats", name, name_of(array.view.dtype));
  return array;
}

float Layer::number(std::string_view name) const {
  const ArrayView& view = floats(name).view;
  if (element_count(view.shape) != 1)
    throw value_error("{} has shape {} but must be one number", name, bracketed(view.shape));
  const auto value = static_cast<float>(load_number(view.data, view.dtype));
  if (!std::isfinite(value)) throw value_error("{} is {} but must be finite", name, value);
  return value;
}

Settings Layer::json(std::string_view name) const {
  const ArrayView& view = tensor(name, DType::uint8, 1).view;
  return Settings::parse({static_cast<const char*>(view.data), static_cast<std::size_t>(view.shape[0])},
                         std::string(name));
}

std::vector<Settings> Layer::values_of(std::string_view key) const {
  std::vector<Settings> values;
  if (config[key]) values.push_back(config[key]);
  for (const Settings& exception : config["dynamic"].otherwise(config["extra_config"]).items()) {
    if (exception[key]) values.push_back(exception[key]);
  }
  return values;
}

Grid Layer::grid_of(std::string_view name, Array& scales, const Shape& shape, std::vector<Grid> candidates) const {
  check_weight_shape(shape);
  ArrayView& view = scales.view;
  const Shape given = view.shape;
  if (given.size() < 2) view = checked(name, {view.data, view.dtype, {element_count(given), 1}});
  if (!config) {
    candidates.insert(candidates.end(), {{Grid::all, Grid::all}, {1, Grid::all}});
    if (shape[1] % view.shape[1] == 0 && is_power_of_two(shape[1] / view.shape[1]))
      candidates.push_back({1, shape[1] / view.shape[1]});
  }
  const auto table_of = [&](Grid grid) {
    return Shape{ceil_div(shape[0], grid.rows), ceil_div(shape[1], grid.columns)};
  };
  std::optional<Grid> found;
  for (const Grid candidate : candidates) {
    if (table_of(candidate) != view.shape) continue;
    const Grid grid{std::min(candidate.rows, shape[0]), std::min(candidate.columns, shape[1])};
    if (found && found != grid) throw value_error("the shape of {} suits several of the config's group sizes", name);
    found = grid;
  }
  if (found) return *found;
  if (!config) throw value_error("its group size does not follow from {}, and there is no config.json beside it", name);
  throw value_error("{} has {} scales for a weight of shape {}, but the config's group size calls for {}", name,
                    bracketed(view.shape), bracketed(shape),
                    candidates.empty() ? "none" : bracketed(table_of(candidates[0])));
}

Array checked_g_idx(const Array& g_idx, std::int64_t group_size) {
  std::map<double, std::int64_t> sizes;
  const ArrayView& view = g_idx.view;
  for (std::int64_t i = 0; is_integer(view.dtype) && i < element_count(view.shape); ++i) {
    const double group = load_number(static_cast<const std::byte*>(view.data) + i * size_of(view.dtype), view.dtype);
    if (++sizes[group] > group_size) {
      throw value_error("g_idx puts more than {} columns in group {}, so other groups' scales would go unused",
                        group_size, group);
    }
  }
  return g_idx;
}

std::optional<Array> zeros_like_scales(Array zeros, const Array& scales) {
  if (zeros.view.shape.size() < 2 && element_count(zeros.view.shape) == element_count(scales.view.shape))
    zeros.view = checked("the zero points", {zeros.view.data, zeros.view.dtype, scales.view.shape});
  const bool are_absent =
      zeros.view.shape == scales.view.shape && letters_in(zeros).find_first_not_of('\0') == std::string::npos;
  return are_absent ? std::nullopt : std::optional(zeros);
}

Array transposed(Array matrix) {
  std::ranges::reverse(matrix.view.shape);
  std::ranges::reverse(matrix.view.strides);
  return matrix;
}

Array scalar(float value) { return dense_copy({&value, DType::float32}); }

CodeReader rows_of_fields(Array packed, std::int64_t row_size, std::int64_t columns, int bits) {
  return [=, packed = std::move(packed)](std::int64_t first_row, std::span<Code> codes) {
    for (std::int64_t row = 0; row * columns < std::ssize(codes); ++row) {
      read_fields(static_cast<const std::byte*>(packed.view.data) + (first_row + row) * row_size, bits,
                  codes.subspan(row * columns, columns));
    }
  };
}

std::vector<std::uint32_t> word_columns(const ArrayView& matrix, std::int64_t first, std::int64_t count) {
  constexpr std::int64_t band = 8;  // rows; no more than a set of the cache has ways, as they may all fall in one
  const std::int64_t rows = matrix.shape[0];
  const std::int64_t width = matrix.shape[1];
  const auto* start = static_cast<const std::byte*>(matrix.data) + 4 * first;
  std::vector<std::uint32_t> words(count * rows);
  for (std::int64_t top = 0; top < rows; top += band) {
    const std::int64_t bottom = std::min(top + band, rows);
    for (std::int64_t column = 0; column < count; ++column) {
      for (std::int64_t row = top; row < bottom; ++row)
        std::memcpy(&words[column * rows + row], start + 4 * (row * width + column), 4);
    }
  }
  return words;
}

void read_nibble_columns(const ArrayView& matrix, std::int64_t first_row, std::span<Code> codes, bool is_reordered) {
  const std::int64_t columns = matrix.shape[0];
  const std::int64_t rows = std::ssize(codes) / columns;
  const std::vector<std::uint32_t> words =
      word_columns(matrix, first_row / 8, ceil_div(first_row + rows, 8) - first_row / 8);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t place = first_row % 8 + row;
    const std::uint32_t* source = &words[place / 8 * columns];
    const auto shift = static_cast<int>(is_reordered ? place % 8 / 2 * 4 + place % 2 * 16 : place % 8 * 4);
    for (std::int64_t column = 0; column < columns; ++column)
      codes[row * columns + column] = source[column] >> shift & 15;
  }
}

}  // namespace bitlathe::checkpoints
