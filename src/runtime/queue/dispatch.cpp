#include "runtime/queue/dispatch.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "types/array_view.hpp"

namespace bitlathe::queue {
namespace {

std::vector<Range> merged(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  std::vector<Range> apart;
  for (const Range& range : ranges) {
    if (range.first == range.second) continue;
    if (apart.empty() || range.first > apart.back().second) apart.push_back(range);
    apart.back().second = std::max(apart.back().second, range.second);
  }
  return apart;
}

bool meet(std::span<const Range> some, std::span<const Range> others) {
  return std::ranges::any_of(some, [&](const Range& range) {
    const auto next = std::ranges::upper_bound(others, range.first, {}, &Range::second);
    return next != others.end() && next->first < range.second;
  });
}

}  // namespace

Range range_of(const ArrayView& array) {
  const auto first = reinterpret_cast<std::uintptr_t>(array.data);
  const Extent extent = extent_of(array);
  return {first + extent.begin, first + extent.end};
}

std::vector<std::vector<int>> dependencies(std::span<const Dispatch> dispatches) {
  struct Users {
    std::vector<int> writer;   // the last, if any
    std::vector<int> readers;  // since then
  };
  std::map<std::uintptr_t, Users> stretches{{0, {}}};  // each reaches to the next
  const auto cut_at = [&](std::uintptr_t address) {
    return stretches.try_emplace(address, std::prev(stretches.upper_bound(address))->second).first;
  };
  std::vector<std::vector<int>> all;
  for (int own = 0; own < std::ssize(dispatches); ++own) {
    std::set<int> earlier;
    for (std::size_t i = 0; i < dispatches[own].arrays.size(); ++i) {
      const auto [first, last] = range_of(dispatches[own].arrays[i]);
      const auto end = cut_at(last);
      for (auto stretch = cut_at(first); stretch != end; ++stretch) {
        Users& users = stretch->second;
        earlier.insert(users.writer.begin(), users.writer.end());
        users.readers.push_back(own);
        if (!dispatches[own].written[i]) continue;
        earlier.insert(users.readers.begin(), users.readers.end());
        users = {{own}, {}};
      }
    }
    all.emplace_back(earlier.begin(), earlier.lower_bound(own));
  }
  return all;
}

Footprint::Footprint(std::span<const Dispatch> dispatches) {
  for (const Dispatch& dispatch : dispatches) {
    for (std::size_t i = 0; i < dispatch.arrays.size(); ++i) {
      used_.push_back(range_of(dispatch.arrays[i]));
      if (dispatch.written[i]) written_.push_back(used_.back());
    }
  }
  used_ = merged(std::move(used_));
  written_ = merged(std::move(written_));
}

bool Footprint::writes(const ArrayView& array) const { return meet(merged({range_of(array)}), written_); }

bool Footprint::conflicts_with(const Footprint& other) const {
  return meet(written_, other.used_) || meet(other.written_, used_);
}

}  // namespace bitlathe::queue
