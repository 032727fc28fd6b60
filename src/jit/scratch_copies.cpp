#include "jit/scratch_copies.hpp"

#include <algorithm>

#include "base/types/array_view.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t kept_alignment = 256;

// A run of memory, and the arguments that lie in it.
struct Stretch {
  std::byte* begin;
  std::byte* end;
  std::vector<std::size_t> arguments;
};

// No two of them overlap. An array that is somewhere else is left for the launch to refuse.
std::vector<Stretch> stretches_of(std::span<const Argument> arguments, const std::string& memory) {
  std::vector<Stretch> each;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ArrayView* array = arguments[i].array();
    if (array == nullptr || array->device != memory || element_count(array->shape) == 0) continue;
    const auto [begin, end] = extent_of(*array);
    each.push_back({static_cast<std::byte*>(array->data) + begin, static_cast<std::byte*>(array->data) + end, {i}});
  }
  std::ranges::sort(each, {}, &Stretch::begin);
  std::vector<Stretch> merged;
  for (const Stretch& next : each) {
    if (merged.empty() || next.begin >= merged.back().end) merged.push_back({next.begin, next.end, {}});
    merged.back().end = std::max(merged.back().end, next.end);
    merged.back().arguments.push_back(next.arguments[0]);
  }
  return merged;
}

}  // namespace

ScratchCopies::ScratchCopies(std::span<const Argument> real, std::span<const ir::Kernel* const> kernels, Device& device,
                             Stream stream)
    : device_(&device), arguments_(real.begin(), real.end()) {
  for (const Stretch& stretch : stretches_of(real, device.facts.memory)) {
    bool read = false;
    bool written = false;
    for (const ir::Kernel* kernel : kernels) {
      for (const std::size_t i : stretch.arguments) {
        read |= kernel->parameters[i].read;
        written |= kernel->parameters[i].written;
      }
    }
    if (!written) continue;
    const std::int64_t size = stretch.end - stretch.begin;
    const Buffer memory = device.allocate(size + kept_alignment);
    const auto gap = reinterpret_cast<std::uintptr_t>(stretch.begin) - reinterpret_cast<std::uintptr_t>(memory.get());
    std::byte* begin = static_cast<std::byte*>(memory.get()) + gap % kept_alignment;
    copies_.push_back({memory, begin, stretch.begin, size, read});
    device.queue_copy(begin, stretch.begin, size, stream);
    for (const std::size_t i : stretch.arguments) {
      void*& data = std::get<ArrayView>(arguments_[i].value).data;
      data = begin + (static_cast<std::byte*>(data) - stretch.begin);
    }
  }
}

void ScratchCopies::reset(Stream stream) const {
  for (const Copy& copy : copies_) {
    if (copy.read) device_->queue_copy(copy.to, copy.from, copy.size, stream);
  }
}

}  // namespace bitlathe
