// A graph made ready to run: its kernels compiled, its constants on the device, and a place for each tensor.
#pragma once

#include "graph/passes/passes.hpp"
#include "runtime/launch.hpp"

namespace bitlathe::graph {

// One run's sizes and memory.
struct Binding {
  Point point;
  std::vector<std::byte*> bases;               // of each input, each output, and the arena
  std::map<std::size_t, Weight> weights = {};  // among the inputs
};

struct Step {
  std::string
      kind;  // "product", "chain", "loops", "scatter", "library" or "dequantize"; "copy" for loops that only move
  std::vector<std::string> operators;
  std::string name;  // of the result
  DType dtype;
  Sizes shape;
  std::vector<int> order;
  bool converts = false;                          // it is a copy between two orders
  Sizes sizes = {};                               // the last product's batch, rows, columns and K
  std::vector<std::string> inputs = {};           // that it reads,
  std::vector<std::size_t> earlier = {};          // and the steps whose results it does
  std::shared_ptr<const SourceFile> source = {};  // unless it is the library's

  std::function<LaunchList(const Binding&)> launches = {};
  std::set<std::size_t> bases = {};  // that those depend on,
  bool varies = false;               // and whether they do on the point

  // A step that is always one launch of the same kernel can set that launch's arguments in place.
  std::function<void(const Binding&, std::span<Argument>)> update = {};
};

struct PortLayout {
  DType dtype;
  Sizes shape;
  Sizes strides;
  Size span;                                // in bytes; 0 for an input that no kernel reads
  std::optional<std::size_t> extends = {};  // an input that this output may lie over, with the same start and strides
};

// What a model's plans share.
struct Shared {
  std::map<std::string, std::weak_ptr<void>> constants;
  std::map<Key, std::weak_ptr<Weight>> weights;
  RoundedMatrices rounded;
  Kernels packing;                                                     // that put those on a device
  std::map<std::string, std::shared_ptr<const LazyKernel>> generated;  // by their text
};

struct Plan {
  std::vector<PortLayout> inputs;
  std::vector<PortLayout> outputs;                    // the faults of indices come last, if any are checked
  std::vector<std::pair<Size, std::string>> checked;  // how many of those there are for each result that indices pick
  std::vector<Step> steps;
  std::int64_t arena_size = 0;                    // for any point of the segment
  std::vector<std::shared_ptr<const void>> held;  // constants

  [[nodiscard]] std::size_t arena() const { return inputs.size() + outputs.size(); }  // its place among the bases

  // Those that a run at this point launches, but for a Weight that is an input.
  [[nodiscard]] Kernels kernels_at(const Point& point) const;
};

Plan make_plan(Graph& graph, const Settings& settings, Shared& shared);

}  // namespace bitlathe::graph
