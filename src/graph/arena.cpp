#include "graph/arena.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "base/support/integers.hpp"

namespace bitlathe::graph {

// In the order of time, each takes the tightest gap between those that are still in use.
std::int64_t place_leases(std::span<Lease> leases) {
  constexpr std::int64_t alignment = 256;
  std::vector<Lease*> waiting;
  for (Lease& lease : leases) waiting.push_back(&lease);
  std::ranges::stable_sort(waiting, {}, &Lease::first);
  std::map<std::int64_t, const Lease*> taken;
  std::int64_t total = 0;
  for (Lease* lease : waiting) {
    std::erase_if(taken, [&](const auto& entry) { return entry.second->last < lease->first; });
    std::int64_t end = 0;
    std::int64_t tightest = -1;
    for (const auto& [offset, other] : taken) {
      if (offset - end >= std::max(lease->size, alignment) && (tightest < 0 || offset - end < tightest))
        std::tie(lease->offset, tightest) = std::pair(end, offset - end);
      end = offset + round_up(std::max(other->size, alignment), alignment);
    }
    if (tightest < 0) lease->offset = end;
    taken[lease->offset] = lease;
    total = std::max(total, lease->offset + lease->size);
  }
  return total;
}

}  // namespace bitlathe::graph
