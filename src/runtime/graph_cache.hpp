// Runs bound lists as a KernelGraph, and updates only the nodes of lists that have been replaced or changed.
#pragma once

#include <list>

#include "runtime/launch.hpp"

namespace bitlathe {

class GraphCache {
 public:
  using Lists = std::span<const std::shared_ptr<BoundList>>;

  // Each series of kernels has a graph of its own, which is made when the series comes a second time. Lists that start
  // the same kernel must call the same of its arguments `settled`.
  void run(Device& device, Lists lists, Stream stream);

 private:
  struct Entry {
    std::vector<std::shared_ptr<BoundList>> lists;
    std::vector<std::int64_t> revisions = std::vector<std::int64_t>(lists.size());  // of those, as the graph has them
    std::unique_ptr<KernelGraph> graph = {};

    void update(Lists others);
  };

  std::list<Entry> entries_;  // the latest first
};

}  // namespace bitlathe
