// A function of arrays, which is planned for each set of shapes that it meets.
#pragma once

#include <list>
#include <set>
#include <variant>

#include "base/support/fork.hpp"
#include "graph/plan.hpp"

namespace bitlathe::graph {

using Input = std::variant<ArrayView, Weight>;

bool is_dense(const ArrayView& view);
bool has_tiered_weight(const std::vector<Input>& inputs);

// Puts an input where a plan reads it.
void copy_in(Device& device, void* place, const ArrayView& array, Stream stream);

// Threads may share one, and then take turns.
class Program {
 public:
  // Adds to a graph what follows from its inputs, and returns the outputs.
  using Build = std::function<std::vector<Tensor*>(Graph&, const std::vector<Tensor*>&)>;

  Program(Settings settings, std::vector<std::string> names, Build build)
      : settings_(std::move(settings)), names_(std::move(names)), build_(std::move(build)) {}

  // The results are on the host if all the arrays are, and are ready when this returns.
  std::vector<Array> run(const std::vector<Input>& inputs, Stream stream);

  // Inputs with their types and shapes, and with data only where a shape depends on it.
  using Outline = std::vector<Array>;

  // Null if it would need data that is not there.
  const Plan* prepare(const Outline& inputs);

  // With no device: all that one would need for these inputs, and for those that were prepared before.
  Kernels kernels_for(const Outline& inputs);

  // Another program that is prepared for these, in this order, needs no other kernels for the shapes that this has met.
  struct History {
    std::vector<Outline> outlines;
    std::set<const Executable*> kernels;
  };
  History history();

  [[nodiscard]] const Settings& settings() const { return settings_; }

  struct Report {
    std::vector<Step> steps;
    std::int64_t arena_size;
    std::vector<double> seconds;  // for each step, the least of its runs
  };
  Report report(const std::vector<Input>& inputs, int runs);

 private:
  struct Entry {
    std::string key;
    Outline outline;
    Plan plan;
  };

  std::vector<Array> record(const std::vector<Input>& inputs);
  Plan private_plan(const std::vector<Input>& inputs);
  Plan* plan_for(const std::vector<Input>& inputs, Stream stream);
  [[nodiscard]] std::optional<Outline> outline_of(const std::vector<Input>& inputs, Stream stream) const;
  Plan build(const Outline& outline);
  void need_values(const Graph& graph, Tensor& tensor);
  void bring_in(const Plan& plan, const std::vector<Input>& inputs, Stream stream) const;

  Settings settings_;
  std::vector<std::string> names_;
  Build build_;
  Shared shared_;
  std::set<std::size_t> shaping_;  // the inputs on whose values a shape depends
  std::list<Entry> plans_;         // the latest first
  History history_;
  Kernels planned_;  // if there is no device
  ForkSafeMutex mutex_{[this] { abandon(shared_, shaping_, plans_, history_); }};
};

}  // namespace bitlathe::graph
