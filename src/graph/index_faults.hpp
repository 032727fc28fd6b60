// What a plan's checks of indices have found. A run that does not wait leaves them for later.
#pragma once

#include <deque>

#include "graph/plan.hpp"

namespace bitlathe::graph {

// Waits for the stream, and throws if a check has failed. `faults` is the plan's last output.
void check_indices(const Plan& plan, const Point& point, const void* faults, Device& device, Stream stream);

class DeferredChecks {
 public:
  void add(const Plan& plan, const Point& point, const void* faults, Device& device, Stream stream);

  // Throws for the first that has failed, among those that have run. With `waits`, among all.
  void report(Device& device, bool waits);

 private:
  struct Check {
    Buffer faults;  // pinned
    std::vector<std::string> names;
    Mark mark = {};
  };

  std::deque<Check> pending_;
  std::multimap<std::size_t, Buffer> spare_;  // by their elements; pinning takes longer than a run
};

}  // namespace bitlathe::graph
