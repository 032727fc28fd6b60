// A function of arrays, which is planned for each set of shapes that it meets.
#pragma once

#include <list>
#include <mutex>
#include <set>
#include <variant>

#include "graph/plan.hpp"

namespace bitlathe::graph {

using Input = std::variant<ArrayView, Weight>;

// Threads may share one, and then take turns.
class Program {
 public:
  // Adds to a graph what follows from its inputs, and returns the outputs.
  using Build = std::function<std::vector<Tensor*>(Graph&, const std::vector<Tensor*>&)>;

  Program(Settings settings, std::vector<std::string> names, Build build)
      : settings_(std::move(settings)), names_(std::move(names)), build_(std::move(build)) {}

  // The results are on the host if all the arrays are, and are ready when this returns.
  std::vector<Array> run(const std::vector<Input>& inputs, Stream stream);

  // The arrays need no data. If a shape depends on their values, this does nothing.
  void prepare(const std::vector<Input>& inputs);

  struct Report {
    std::vector<Step> steps;
    std::int64_t arena_size;
    std::vector<double> seconds;  // for each step, the least of its runs
  };
  Report report(const std::vector<Input>& inputs, int runs);

 private:
  Plan* plan_for(const std::vector<Input>& inputs, Stream stream, bool has_data = true);
  [[nodiscard]] std::string key_for(const std::vector<Input>& inputs, Stream stream) const;
  Plan build(const std::vector<Input>& inputs, Stream stream);
  void need_values(const Graph& graph, Tensor& tensor);
  void bring_in(const Plan& plan, const std::vector<Input>& inputs, Stream stream) const;

  Settings settings_;
  std::vector<std::string> names_;
  Build build_;
  std::mutex mutex_;
  Shared shared_;
  std::set<std::size_t> shaping_;                  // the inputs on whose values a shape depends
  std::list<std::pair<std::string, Plan>> plans_;  // the latest first
};

}  // namespace bitlathe::graph
