#include "runtime/queue/dispatch.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/types/array_view.hpp"

namespace bitlathe::queue {
namespace {

using Ranges = std::map<std::uintptr_t, std::uintptr_t>;

void include(Ranges& ranges, Range range) {
  if (range.first == range.second) return;
  auto next = ranges.upper_bound(range.first);
  if (next != ranges.begin() && std::prev(next)->second >= range.first) --next;
  for (; next != ranges.end() && next->first <= range.second; next = ranges.erase(next))
    range = {std::min(range.first, next->first), std::max(range.second, next->second)};
  ranges.insert(range);
}

bool meets(const Ranges& ranges, Range range) {
  const auto after = ranges.lower_bound(range.second);
  return range.first != range.second && after != ranges.begin() && std::prev(after)->second > range.first;
}

bool meet(const Ranges& some, const Ranges& others) {
  return std::ranges::any_of(some, [&](const Range& range) { return meets(others, range); });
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
  for (int current = 0; current < std::ssize(dispatches); ++current) {
    std::set<int> earlier;
    for (std::size_t i = 0; i < dispatches[current].arrays.size(); ++i) {
      const auto [first, last] = range_of(dispatches[current].arrays[i]);
      const auto end = cut_at(last);
      for (auto stretch = cut_at(first); stretch != end; ++stretch) {
        Users& users = stretch->second;
        earlier.insert(users.writer.begin(), users.writer.end());
        users.readers.push_back(current);
        if (!dispatches[current].written[i]) continue;
        earlier.insert(users.readers.begin(), users.readers.end());
        users = {{current}, {}};
      }
    }
    all.emplace_back(earlier.begin(), earlier.lower_bound(current));
  }
  return all;
}

void Footprint::add(const Dispatch& dispatch) {
  for (std::size_t i = 0; i < dispatch.arrays.size(); ++i) {
    include(used_, range_of(dispatch.arrays[i]));
    if (dispatch.written[i]) include(written_, range_of(dispatch.arrays[i]));
  }
}

bool Footprint::writes(const ArrayView& array) const { return meets(written_, range_of(array)); }

bool Footprint::conflicts_with(const Footprint& other) const {
  return meet(written_, other.used_) || meet(other.written_, used_);
}

}  // namespace bitlathe::queue
