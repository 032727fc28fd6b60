// A plan's launches, with their arguments. Only the steps that a new size or address concerns are bound again.
#pragma once

#include "graph/plan.hpp"
#include "runtime/graph_cache.hpp"

namespace bitlathe::graph {

// What the library's matmuls use, one after another. If it grows, the earlier memory lasts while a list has it.
class Workspace {
 public:
  Buffer of_size(Device& device, std::int64_t size);

 private:
  Buffer memory_;
  std::int64_t size_ = 0;
};

class BoundPlan {
 public:
  using Lists = std::vector<std::shared_ptr<BoundList>>;

  struct Context {
    Device* device;
    Kernels* met;                    // gains the kernels of the library's matmuls, which follow from their sizes
    Workspace* workspace = nullptr;  // without one, each run of a list takes its own
  };

  // One for each step.
  const Lists& bind(const Plan& plan, const Binding& binding, const Context& context);

  // A GPU gets the steps as a series of graphs, and runs each while the host binds and updates the next.
  void run(const Plan& plan, const Binding& binding, const Context& context, Stream stream);

 private:
  struct Chunk {
    std::size_t begin;  // among the steps
    std::size_t end;
    GraphCache graphs = {};
  };

  static std::vector<Chunk> chunks_of(const Plan& plan);
  void bind_chunks(const Plan& plan, const Binding& binding, const Context& context,
                   const std::function<void(Chunk&)>& when_bound);

  Point point_;
  std::vector<std::byte*> bases_;
  Lists lists_;
  std::vector<Chunk> chunks_;
};

}  // namespace bitlathe::graph
