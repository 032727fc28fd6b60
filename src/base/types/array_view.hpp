#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "bitlathe/array.hpp"

namespace bitlathe {

Shape row_major_strides(const Shape& shape);
std::optional<Shape> parse_shape(std::string_view spelling);  // such as "8x4096x4096"
std::int64_t element_count(const Shape& shape);
std::int64_t bytes_of(const ArrayView& view);  // if it were dense

// The bytes of a dense array on the host.
inline std::string_view letters_in(const Array& array) {
  return {static_cast<const char*>(array.view.data), static_cast<std::size_t>(bytes_of(array.view))};
}

// The view with its strides filled in, once its fields are known to agree. Errors call it `name`.
ArrayView checked(std::string_view name, ArrayView view);

// The bytes that an array's elements span, counted from its first element. Empty if it has none.
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};
Extent extent_of(DType dtype, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides);
inline Extent extent_of(const ArrayView& view) { return extent_of(view.dtype, view.shape, view.strides); }

// Whether they differ at most in their addresses.
bool are_alike(const ArrayView& a, const ArrayView& b);
bool extents_overlap(const ArrayView& a, const ArrayView& b);

// False if two indices might name the same element, as they do in a broadcast.
bool elements_are_distinct(const ArrayView& view);

// The first element of a row, where rows are counted across all axes but the last.
const std::byte* row_address(const ArrayView& view, std::int64_t row);

// The index of an element given as such a row and a column.
Shape index_of(const Shape& shape, std::int64_t row, std::int64_t column);

// A new array on the host, and a row-major copy of one that is there.
Array host_array(DType dtype, const Shape& shape);
Array dense_copy(const ArrayView& view);

// One row of a host array, converted to float32.
void read_row(const ArrayView& view, std::int64_t row, std::span<float> values);

// Whether each row is whole, aligned 16-byte chunks, in an array of a size and strides that TMA takes.
bool has_aligned_rows(const ArrayView& view);

}  // namespace bitlathe
