#include "runtime/backends/sim/memory.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/support/text.hpp"

namespace bitlathe::sim {
namespace {

constexpr int widest_access = 16;

}  // namespace

void merge(Times& into, const Times& other) {
  into.resize(std::max(into.size(), other.size()));
  std::ranges::transform(other, into, into.begin(), [](std::uint32_t a, std::uint32_t b) { return std::max(a, b); });
}

void merge(Clock& into, const Clock& other) {
  merge(static_cast<Times&>(into), other);
  for (const auto& [cluster, times] : other.earlier) merge(into.earlier[cluster], times);
}

Memory::Memory(std::string name, std::byte* origin, Extent extent, bool watched)
    : name_(std::move(name)), origin_(origin), extent_(extent), watched_(watched) {}

void Memory::reset() {
  std::memset(origin_, poison, extent_.end);
  pages_.clear();
}

std::span<Memory::History> Memory::histories(std::int64_t offset, int size) {
  const auto address = reinterpret_cast<std::uintptr_t>(origin_ + offset);
  return std::span(pages_[address / page_size]).subspan(address % page_size, std::min(size, widest_access));
}

void Memory::note(History& history, Use use, const Access& access, const Clock& known) const {
  const char* verb = access.atomic ? "atomic operation" : use == Use::read ? "read" : "write";
  if (history.in_flight)
    throw Fault{text("race: this {} of {} meets a copy that has not been waited for", verb, name_), history.write};
  if (history.write.where != nullptr && !history.write.precedes(access, known)) {
    throw Fault{text("race: nothing orders this {} of {} after another thread's write", verb, name_), history.write};
  }
  history.has_atomics |= access.atomic;
  for (const Access& read : use != Use::read || history.has_atomics ? history.reads : std::span<const Access>()) {
    if ((use == Use::read && read.atomic == access.atomic) || read.precedes(access, known)) continue;
    throw Fault{text("race: nothing orders this {} of {} after another thread's {}", verb, name_,
                     read.atomic ? "atomic operation" : "read"),
                read};
  }
  if (use != Use::read) {
    history.has_atomics = false;
    history.write = access;
    history.in_flight = use == Use::start_copy;
    history.reads.clear();
    return;
  }
  // One read stands for each warp of this cluster, and one for all earlier clusters.
  const auto same = std::ranges::find_if(history.reads, [&](const Access& read) {
    return read.cluster == access.cluster && read.warp == access.warp && read.atomic == access.atomic;
  });
  if (same != history.reads.end()) {
    const bool ordered = same->precedes(access, known);
    *same = access;
    if (!ordered) same->lane = Access::several_lanes;
  } else if (keeps_all_reads || history.reads.empty() || history.reads[0].cluster == access.cluster) {
    history.reads.push_back(access);
  }
}

std::byte* Memory::use(Use use, std::int64_t offset, int size, const Access& access, const Clock& known) {
  if (offset < extent_.begin || offset + size > extent_.end) {
    throw Fault{text("out of bounds: bytes {} to {} of {}, which has bytes {} to {}", offset, offset + size - 1, name_,
                     extent_.begin, extent_.end - 1)};
  }
  if (reinterpret_cast<std::uintptr_t>(origin_ + offset) % std::min(size, widest_access) != 0) {
    throw Fault{text("misaligned: {} bytes at byte {} of {}", size, offset, name_)};
  }
  for (int first = 0; watched_ && first < size; first += widest_access) {
    for (History& history : histories(offset + first, size)) note(history, use, access, known);
  }
  return origin_ + offset;
}

const Access* Memory::write_since(const Times& times, int warps, std::int64_t offset, int size) {
  for (const History& history : histories(offset, size)) {
    if (history.write.where != nullptr && history.write.warp < warps && !history.write.is_before(times))
      return &history.write;
  }
  return nullptr;
}

void Memory::finish_copy(std::int64_t offset, int size, const Access& landing) {
  for (int first = 0; watched_ && first < size; first += widest_access) {
    for (History& history : histories(offset + first, size)) {
      history.in_flight = false;
      history.write = {history.write.where, landing.cluster, landing.time, landing.warp, landing.lane};
    }
  }
}

}  // namespace bitlathe::sim
