#include "checkpoints/rearranged.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::checkpoints {
namespace {

void check_extent(const std::string& name, const std::string& file, const Shape& shape, std::size_t axis,
                  std::int64_t extent) {
  if (shape.size() > axis && shape[axis] == extent && element_count(shape) > 0) return;
  throw value_error("'{}' in '{}' has shape {}, but the settings call for {} {}", name, file, bracketed(shape), extent,
                    axis == 0 ? "rows" : "columns");
}

void change_matrix(const std::string& name, Entry& entry, std::size_t axis, std::int64_t extent,
                   std::function<WeightSource(WeightSource)> change) {
  entry.open = [=, open = entry.open, file = entry.file, change = std::move(change)] {
    WeightSource source = open();
    if (source.shape.size() != 2) throw value_error("it has shape {}, but must be a matrix", bracketed(source.shape));
    check_extent(name, file, source.shape, axis, extent);
    return change(std::move(source));
  };
}

void move_in_array(const std::string& name, Entry& entry, std::size_t axis, std::int64_t extent, const Order& order) {
  const auto [given, holder] = open_array(entry);
  check_extent(name, entry.file, given.shape, axis, extent);
  Array moved = host_array(given.dtype, given.shape);
  const std::int64_t count = axis == 0 ? extent : given.shape[0] * extent;
  const std::int64_t size = bytes_of(given) / count;
  for (std::int64_t i = 0; i < count; ++i) {
    std::copy_n(static_cast<const std::byte*>(given.data) + (i / extent * extent + order(i % extent)) * size, size,
                static_cast<std::byte*>(moved.view.data) + i * size);
  }
  entry.stored.clear();
  entry.array = std::move(moved);
}

Entry run_of_rows(const std::string& name, Entry entry, std::int64_t rows, std::int64_t first, std::int64_t count) {
  if (entry.open) {
    change_matrix(name, entry, 0, rows, [=](WeightSource source) { return rows_of(std::move(source), first, count); });
    return entry;
  }
  ArrayView& view = entry.array.view;
  check_extent(name, entry.file, view.shape, 0, rows);
  std::span<const std::byte>& bytes = entry.stored.at(0).bytes;
  bytes = bytes.subspan(bytes.size() / rows * first, bytes.size() / rows * count);
  view.shape[0] = count;
  view.data = const_cast<std::byte*>(bytes.data());
  return entry;
}

}  // namespace

void move_rows(const std::string& name, Entry& entry, std::int64_t rows, const Order& order) {
  if (!entry.open) return move_in_array(name, entry, 0, rows, order);
  change_matrix(name, entry, 0, rows,
                [order](WeightSource source) { return with_rows_moved(std::move(source), order); });
}

void move_columns(const std::string& name, Entry& entry, std::int64_t columns, const Order& order) {
  if (!entry.open) return move_in_array(name, entry, 1, columns, order);
  change_matrix(name, entry, 1, columns, [order, columns](const WeightSource& source) {
    Shape picked(columns);
    for (std::int64_t i = 0; i < columns; ++i) picked[i] = order(i);
    return with_columns_moved(source, picked);
  });
}

std::array<Entry, 2> split_rows(const std::string& name, const Entry& entry, std::int64_t rows, std::int64_t count) {
  return {run_of_rows(name, entry, rows, 0, count), run_of_rows(name, entry, rows, count, rows - count)};
}

std::vector<float> floats_of(const std::string& name, const Entry& entry) {
  if (entry.open || entry.array.view.shape.size() != 1 || !is_float(entry.array.view.dtype))
    throw value_error("'{}' in '{}' must be a vector of floats", name, entry.file);
  std::vector<float> values(entry.array.view.shape[0]);
  read_row(checked(name, open_array(entry).view), 0, values);
  return values;
}

void map_floats(const std::string& name, Entry& entry, float (*function)(float)) {
  const std::vector<float> values = floats_of(name, entry);
  entry.stored.clear();
  entry.array = host_array(DType::float32, {std::ssize(values)});
  std::ranges::transform(values, static_cast<float*>(entry.array.view.data), function);
}

}  // namespace bitlathe::checkpoints
