// A graph made ready to run: its kernels compiled, its constants on the device, and a place for each tensor.
#pragma once

#include "graph/passes/passes.hpp"
#include "runtime/launch.hpp"

namespace bitlathe::graph {

struct Step {
  std::string kind;  // "product", "chain", "loops", "library" or "dequantize"; "copy" for loops that only move
  std::vector<std::string> operators;
  std::string name;  // of the result
  DType dtype;
  Shape shape;
  std::vector<int> order;
  bool converts = false;                          // it is a copy between two orders
  Shape sizes = {};                               // the last product's batch, rows, columns and K
  std::vector<std::string> reads = {};            // steps by number, and inputs by name
  std::shared_ptr<const SourceFile> source = {};  // unless it is the library's
  LaunchList launches = {};                       // until they are bound,
  Work run = {};                                  // which gives this
};

// What a model's plans share. They never run at the same time.
struct Shared {
  struct Form {
    Shape values;
    std::vector<bool> open;  // the numbers that have differed between plans
  };

  std::map<std::string, std::weak_ptr<void>> constants;
  std::map<Key, std::weak_ptr<Weight>> weights;
  std::map<std::pair<Key, int>, Form> forms;  // by the kernel's text, and how many before it in a plan have the same
  Buffer arena;
  std::int64_t arena_size = 0;
};

struct Plan {
  std::vector<ArrayView> inputs;                                // where each is to be put; no data if nothing reads it
  std::vector<std::shared_ptr<std::optional<Weight>>> weights;  // or, for a Weight, this
  std::vector<ArrayView> outputs;
  std::vector<Step> steps;
  std::set<const Executable*> kernels;  // all but the library's
  Kernels packing;                      // with no device: those that will put its weights on one
  std::int64_t arena_size = 0;
  std::vector<std::shared_ptr<void>> held;  // the arena, and then constants
  Work replay;                              // all steps, once they have run one by one
  ArrayView faults;                         // of the graph's checks of indices
  std::vector<std::string> checked;         // for each of those, the name of the result that the indices pick

  // Those of the steps that are not bound yet, and `packing`.
  [[nodiscard]] Kernels kernels_to_load() const;

  // After the steps. If there are checks it waits for them, and throws if one has failed.
  void check_indices(Device& device, Stream stream) const;
};

Plan make_plan(Graph& graph, const Settings& settings, Shared& shared);

}  // namespace bitlathe::graph
