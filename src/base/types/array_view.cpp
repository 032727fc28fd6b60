#include "base/types/array_view.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "base/types/small_floats.hpp"

namespace bitlathe {
namespace {

constexpr double max_elements = 0x1p56;

template <typename Element, typename Widen>
void read_elements(const std::byte* source, std::int64_t stride, std::span<float> values, Widen widen) {
  const auto read = [&](auto step) {
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      Element element;
      std::memcpy(&element, source + i * step * std::int64_t{sizeof element}, sizeof element);
      values[i] = widen(element);
    }
  };
  stride == 1 ? read(std::integral_constant<int, 1>()) : read(stride);  // the first vectorizes
}

}  // namespace

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

std::optional<Shape> parse_shape(std::string_view spelling) {
  Shape shape;
  std::istringstream parts(normalized(spelling) + 'x');
  for (std::string part; std::getline(parts, part, 'x');) {
    const std::optional<std::int64_t> extent = parse_integer(part);
    if (!extent) return std::nullopt;
    shape.push_back(*extent);
  }
  return shape;
}

std::int64_t element_count(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count *= extent;
  return count;
}

std::int64_t bytes_of(const ArrayView& view) { return element_count(view.shape) * size_of(view.dtype); }

ArrayView checked(std::string_view name, ArrayView view) {
  if (static_cast<int>(view.dtype) >= dtype_count) {
    throw type_error("{} has dtype number {}, which names no dtype", name, static_cast<int>(view.dtype));
  }
  double count = 1;
  for (const std::int64_t extent : view.shape) {
    count *= static_cast<double>(std::max<std::int64_t>(extent, 1));
    if (extent < 0 || count > max_elements)
      throw value_error("{} has the impossible shape {}", name, bracketed(view.shape));
  }
  if (view.strides.empty()) view.strides = row_major_strides(view.shape);
  if (view.strides.size() != view.shape.size()) {
    throw value_error("{} has shape {} but strides {}", name, bracketed(view.shape), bracketed(view.strides));
  }
  if (view.data == nullptr && element_count(view.shape) > 0) {
    throw value_error("{} has shape {} but no data", name, bracketed(view.shape));
  }
  if (view.device == "cuda") view.device = "cuda:0";
  return view;
}

Extent extent_of(DType dtype, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides) {
  Extent extent{0, size_of(dtype)};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return {};
    const std::int64_t reach = (shape[axis] - 1) * strides[axis] * size_of(dtype);
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

bool are_alike(const ArrayView& a, const ArrayView& b) {
  if (a.dtype != b.dtype || a.shape != b.shape || a.device != b.device) return false;
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool extents_overlap(const ArrayView& a, const ArrayView& b) {
  const std::int64_t distance = reinterpret_cast<std::intptr_t>(b.data) - reinterpret_cast<std::intptr_t>(a.data);
  const Extent first = extent_of(a);
  const Extent second = extent_of(b);
  return std::max(first.begin, second.begin + distance) < std::min(first.end, second.end + distance);
}

bool elements_are_distinct(const ArrayView& view) {
  if (element_count(view.shape) == 0) return true;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) axes.emplace_back(std::abs(view.strides[axis]), view.shape[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (stride <= reach) return false;
    reach += stride * (extent - 1);
  }
  return true;
}

const std::byte* row_address(const ArrayView& view, std::int64_t row) {
  std::int64_t offset = 0;
  for (std::size_t axis = view.shape.size() - 1; axis-- > 0; row /= view.shape[axis]) {
    offset += row % view.shape[axis] * view.strides[axis];
  }
  return static_cast<const std::byte*>(view.data) + offset * size_of(view.dtype);
}

Shape index_of(const Shape& shape, std::int64_t row, std::int64_t column) {
  Shape index(shape.size(), column);
  for (std::size_t axis = shape.size() - 1; axis-- > 0; row /= shape[axis]) index[axis] = row % shape[axis];
  return index;
}

Array host_array(DType dtype, const Shape& shape) {
  const std::shared_ptr<void> memory(operator new(element_count(shape) * size_of(dtype)),
                                     [](void* address) { operator delete(address); });
  return {{memory.get(), dtype, shape, row_major_strides(shape)}, memory};
}

Array dense_copy(const ArrayView& view) {
  Array copy = host_array(view.dtype, view.shape);
  auto* next = static_cast<std::byte*>(copy.view.data);
  const std::int64_t count = element_count(view.shape);
  const std::int64_t size = size_of(view.dtype);
  if (count > 0 && view.strides == copy.view.strides) {
    std::memcpy(next, view.data, count * size);
    return copy;
  }
  for (std::int64_t row = 0; row * view.shape.back() < count; ++row) {
    const std::byte* given = row_address(view, row);
    for (std::int64_t column = 0; column < view.shape.back(); ++column, next += size)
      std::memcpy(next, given + column * view.strides.back() * size, size);
  }
  return copy;
}

void read_row(const ArrayView& view, std::int64_t row, std::span<float> values) {
  const std::byte* source = row_address(view, row);
  const std::int64_t stride = view.strides.back();
  switch (view.dtype) {
    case DType::float32: read_elements<float>(source, stride, values, [](float value) { return value; }); break;
    case DType::float16:
      read_elements<std::uint16_t>(source, stride, values, [](std::uint16_t bits) { return from_float16(bits); });
      break;
    case DType::bfloat16:
      read_elements<std::uint16_t>(source, stride, values, [](std::uint16_t bits) { return from_bfloat16(bits); });
      break;
    default:
      for (std::int64_t i = 0; i < std::ssize(values); ++i) {
        values[i] = static_cast<float>(load_number(source + i * stride * size_of(view.dtype), view.dtype));
      }
  }
}

bool has_aligned_rows(const ArrayView& view) {
  const std::int64_t chunk = 16 / size_of(view.dtype);
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const std::int64_t extent = view.shape[axis];
    const std::int64_t stride = view.strides[axis];
    const bool fits = axis + 1 == view.shape.size()
                          ? stride == 1 && extent % chunk == 0
                          : extent == 1 || (stride > 0 && stride < std::int64_t{1} << 36 && stride % chunk == 0);
    if (!fits || extent < 1 || extent > 1 << 30) return false;
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0;
}

}  // namespace bitlathe
