#include "runtime/arrays.hpp"

#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe {

ArrayView view_on(const Device& device, void* data, DType dtype, Shape shape) {
  Shape strides = row_major_strides(shape);
  return {data, dtype, std::move(shape), std::move(strides), device.facts.memory};
}

Array new_array(Device& device, DType dtype, const Shape& shape) {
  const Buffer memory = device.allocate_array(element_count(shape) * size_of(dtype));
  return {view_on(device, memory.get(), dtype, shape), memory};
}

Array result_array(Device& device, DType dtype, const Shape& shape) {
  Array array = new_array(device, dtype, shape);
  if (queue::is_recording()) {
    const std::string ones(bytes_of(array.view), dtype == DType::boolean ? '\1' : '\xFF');
    device.upload(array.view.data, ones.data(), std::ssize(ones), device.thread_stream());
  }
  return array;
}

Array scratch_array(Device& device, DType dtype, const Shape& shape, Stream stream) {
  const Buffer memory = device.scratch(element_count(shape) * size_of(dtype), stream);
  return {view_on(device, memory.get(), dtype, shape), memory};
}

Array on_host(const ArrayView& view, Stream stream) { return on_host(device_named(view.device), view, stream); }

Array on_host(Device& device, const ArrayView& view, Stream stream) {
  if (device.facts.target.family == Family::cpu || !device.reaches(view.data)) return {view, nullptr};
  const auto [begin, end] = extent_of(view);
  Array copy{view, device_named("cpu").allocate(end - begin)};
  device.download(copy.memory.get(), static_cast<const std::byte*>(view.data) + begin, end - begin, stream);
  copy.view.data = static_cast<std::byte*>(copy.memory.get()) - begin;
  copy.view.device = "cpu";
  return copy;
}

ArrayView slice(const ArrayView& view, std::int64_t first, std::int64_t count) {
  ArrayView part = view;
  part.data = static_cast<std::byte*>(view.data) + first * view.strides[0] * size_of(view.dtype);
  part.shape[0] = count;
  return part;
}

ArrayView reshaped(ArrayView view, Shape shape) {
  view.strides = row_major_strides(shape);
  view.shape = std::move(shape);
  return view;
}

ArrayView column_slice(const ArrayView& view, std::int64_t first, std::int64_t count) {
  ArrayView part = view;
  part.data = static_cast<std::byte*>(view.data) + first * view.strides.back() * size_of(view.dtype);
  part.shape.back() = count;
  return part;
}

ArrayView with_axes_swapped(ArrayView view, int axis, int other) {
  std::swap(view.shape.at(axis), view.shape.at(other));
  std::swap(view.strides.at(axis), view.strides.at(other));
  return view;
}

std::vector<ArrayView> as_matrices(const ArrayView& view, std::int64_t most_rows) {
  std::int64_t rows = 1;
  std::int64_t stride = 0;
  std::int64_t count = 1;
  for (std::size_t axis = view.shape.size() - 1; axis-- > 0;) {
    if (rows == 1) stride = view.strides[axis];
    const bool goes_on = view.shape[axis] == 1 || view.strides[axis] == rows * stride;
    (count == 1 && rows < most_rows && goes_on ? rows : count) *= view.shape[axis];
  }
  std::vector<ArrayView> matrices;
  matrices.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    matrices.push_back({const_cast<std::byte*>(row_address(view, i * rows)),
                        view.dtype,
                        {rows, view.shape.back()},
                        {rows > 1 ? stride : 0, view.strides.back()},
                        view.device});
  }
  return matrices;
}

}  // namespace bitlathe
