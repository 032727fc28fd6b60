// A plan's launches, with their arguments. Only the steps that a new size or address concerns are bound again.
#pragma once

#include <list>

#include "graph/plan.hpp"

namespace bitlathe::graph {

class BoundPlan {
 public:
  using Works = std::vector<std::shared_ptr<const Work>>;

  // One for each step. The kernels of the library's matmuls, which follow from their sizes, are added to `met`.
  const Works& bind(const Plan& plan, const Binding& binding, Device& device, Kernels& met);

  // On a GPU, a binding that comes again is replayed as a graph.
  void run(const Plan& plan, const Binding& binding, Device& device, Kernels& met, Stream stream);

 private:
  struct Replay {
    Point point;
    std::vector<std::byte*> bases;
    Work work = {};
  };

  Point point_;
  std::vector<std::byte*> bases_;
  Works works_;
  std::list<Replay> replays_;  // the latest first
};

}  // namespace bitlathe::graph
