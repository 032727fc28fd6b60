#include "runtime/host_staging.hpp"

#include <algorithm>
#include <cstring>

#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t visitor_alignment = 128;

}  // namespace

std::byte* HostStaging::on_device(void* address) const {
  const Span& span = *std::ranges::upper_bound(spans_, static_cast<std::byte*>(address), std::less(), &Span::end);
  return static_cast<std::byte*>(span.copy.get()) + reinterpret_cast<std::uintptr_t>(span.begin) % visitor_alignment +
         (static_cast<std::byte*>(address) - span.begin);
}

HostStaging::HostStaging(Device& device, const ir::Kernel& kernel, BoundLaunch& launch) : device_(&device) {
  std::vector<Span> unmerged;
  std::vector<std::pair<ir::Bits*, void*>> pointers;
  ir::Bits* next = launch.values.data();
  for (std::size_t i = 0; i < kernel.parameters.size(); next += kernel.parameters[i++].values.size()) {
    if (kernel.parameters[i].values.empty() || launch.arguments[i].array() == nullptr) continue;
    const ArrayView& array = launch.array(i);
    if (element_count(array.shape) == 0 || device.reaches(array.data)) continue;
    const auto [begin, end] = extent_of(array);
    auto* origin = static_cast<std::byte*>(array.data);
    unmerged.push_back({origin + begin, origin + end, !launch.arguments[i].replaced});
    pointers.emplace_back(next, origin);
    if (kernel.parameters[i].written) written_.push_back(&array);
  }
  std::ranges::sort(unmerged, std::less(), &Span::begin);
  for (const Span& span : unmerged) {
    if (spans_.empty() || span.begin >= spans_.back().end) spans_.push_back(span);
    spans_.back().end = std::max(spans_.back().end, span.end);
    spans_.back().is_needed |= span.is_needed;
  }
  for (Span& span : spans_) {
    span.copy = device.scratch(span.end - span.begin + visitor_alignment, nullptr);
    if (span.is_needed) device.upload(on_device(span.begin), span.begin, span.end - span.begin, nullptr);
  }
  for (const auto& [value, origin] : pointers) *value = reinterpret_cast<std::uintptr_t>(on_device(origin));
}

void HostStaging::end() const {
  for (const ArrayView* array : written_) {
    const auto [begin, end] = extent_of(*array);
    auto* first = static_cast<std::byte*>(array->data) + begin;
    const std::int64_t size = size_of(array->dtype);
    const bool has_gaps = end - begin != bytes_of(*array) || !elements_are_distinct(*array);
    std::vector<std::byte> whole(has_gaps ? end - begin : 0);
    device_->download(has_gaps ? whole.data() : first, on_device(first), end - begin, nullptr);
    if (!has_gaps) continue;
    const std::int64_t columns = array->shape.back();
    for (std::int64_t row = 0; row < element_count(array->shape) / columns; ++row) {
      for (std::int64_t i = 0, at = row_address(*array, row) - first; i < columns;
           ++i, at += array->strides.back() * size)
        std::memcpy(first + at, &whole[at], size);
    }
  }
}

}  // namespace bitlathe
