// Arrays on devices.
#pragma once

#include <cstdint>
#include <vector>

#include "bitlathe/array.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

// A row-major view of a device's memory.
ArrayView view_on(const Device& device, void* data, DType dtype, Shape shape);

Array new_array(Device& device, DType dtype, const Shape& shape);
// A new one that a call returns. While recording, all its bits are set, so floats are NaN until the list has run.
Array result_array(Device& device, DType dtype, const Shape& shape);

Array scratch_array(Device& device, DType dtype, const Shape& shape, Stream stream);

// The array itself if it is on the host, else a copy with the same strides.
Array on_host(const ArrayView& view, Stream stream);

// The same for one that may lie in the device's own memory, even if the device takes its arrays on the host.
Array on_host(Device& device, const ArrayView& view, Stream stream);

inline std::optional<DType> dtype_of(const std::optional<ArrayView>& array) {
  return array ? std::optional(array->dtype) : std::nullopt;
}

// `count` entries of the first axis.
ArrayView slice(const ArrayView& view, std::int64_t first, std::int64_t count);

// The start of a dense array's memory, as a dense array of another shape.
ArrayView reshaped(ArrayView view, Shape shape);

// `count` entries of the last axis.
ArrayView column_slice(const ArrayView& view, std::int64_t first, std::int64_t count);

ArrayView with_axes_swapped(ArrayView view, int axis, int other);

// The rows of [..., K] in order, as few matrices as their strides allow. `most_rows` is a product of its last axes but
// K.
std::vector<ArrayView> as_matrices(const ArrayView& view, std::int64_t most_rows = INT64_MAX);

}  // namespace bitlathe
