#include "graph/arena.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "base/support/integers.hpp"

namespace bitlathe::graph {

// In the order of time, each takes the tightest gap between those that are still in use.
std::int64_t place_live_ranges(std::span<LiveRange> live_ranges) {
  constexpr std::int64_t alignment = 256;
  std::vector<LiveRange*> waiting;
  for (LiveRange& live_range : live_ranges) waiting.push_back(&live_range);
  std::ranges::stable_sort(waiting, {}, &LiveRange::first);
  std::map<std::int64_t, const LiveRange*> taken;
  std::int64_t total = 0;
  for (LiveRange* live_range : waiting) {
    std::erase_if(taken, [&](const auto& entry) { return entry.second->last < live_range->first; });
    std::int64_t end = 0;
    std::int64_t tightest = -1;
    for (const auto& [offset, other] : taken) {
      if (offset - end >= std::max(live_range->size, alignment) && (tightest < 0 || offset - end < tightest))
        std::tie(live_range->offset, tightest) = std::pair(end, offset - end);
      end = offset + round_up(std::max(other->size, alignment), alignment);
    }
    if (tightest < 0) live_range->offset = end;
    taken[live_range->offset] = live_range;
    total = std::max(total, live_range->offset + live_range->size);
  }
  return total;
}

}  // namespace bitlathe::graph
