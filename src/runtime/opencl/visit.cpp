#include "runtime/opencl/visit.hpp"

#include <algorithm>
#include <cstring>

#include "types/array_view.hpp"
#include "types/dtype.hpp"

namespace bitlathe::opencl {
namespace {

constexpr std::int64_t visitor_alignment = 128;

}  // namespace

std::byte* Visit::Span::on_device(const void* address) const {
  return static_cast<std::byte*>(copy.get()) + reinterpret_cast<std::uintptr_t>(begin) % visitor_alignment +
         (static_cast<const std::byte*>(address) - begin);
}

Visit::Visit(Queue& queue, const ir::Kernel& kernel, const Launch& launch) : queue_(&queue) {
  std::vector<Span> own;
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    if (kernel.parameters[i].values.empty() || !std::holds_alternative<const ArrayView*>(launch.arguments[i].value))
      continue;
    const ArrayView& array = launch.array(i);
    if (element_count(array.shape) == 0 || queue.find(array.data)) continue;
    const auto [begin, end] = extent_of(array);
    own.push_back({static_cast<std::byte*>(array.data) + begin, static_cast<std::byte*>(array.data) + end});
    if (kernel.parameters[i].written) written_.push_back(&array);
  }
  std::ranges::sort(own, std::less(), &Span::begin);
  for (const Span& span : own) {
    if (spans_.empty() || span.begin >= spans_.back().end) spans_.push_back(span);
    spans_.back().end = std::max(spans_.back().end, span.end);
  }
  for (Span& span : spans_) {
    span.copy = queue.borrow(span.end - span.begin + visitor_alignment);
    queue.copy(span.on_device(span.begin), span.begin, span.end - span.begin);
  }
}

const Visit::Span& Visit::span_of(const ArrayView& array) const {
  return *std::ranges::upper_bound(spans_, static_cast<std::byte*>(array.data), std::less(), &Span::end);
}

Queue::Place Visit::place_of(const ArrayView& array) const {
  if (element_count(array.shape) == 0) return {};
  const std::optional<Queue::Place> own = queue_->find(array.data);
  return own ? *own : queue_->find(span_of(array).on_device(array.data)).value();
}

void Visit::end() const {
  for (const ArrayView* array : written_) {
    const auto [begin, end] = extent_of(*array);
    auto* first = static_cast<std::byte*>(array->data) + begin;
    const std::int64_t size = size_of(array->dtype);
    const bool has_gaps = end - begin != bytes_of(*array) || !elements_are_distinct(*array);
    std::vector<std::byte> whole(has_gaps ? end - begin : 0);
    queue_->copy(has_gaps ? whole.data() : first, span_of(*array).on_device(first), end - begin);
    if (!has_gaps) continue;
    const std::int64_t columns = array->shape.back();
    for (std::int64_t row = 0; row < element_count(array->shape) / columns; ++row) {
      for (std::int64_t i = 0, at = row_address(*array, row) - first; i < columns;
           ++i, at += array->strides.back() * size)
        std::memcpy(first + at, &whole[at], size);
    }
  }
}

}  // namespace bitlathe::opencl
