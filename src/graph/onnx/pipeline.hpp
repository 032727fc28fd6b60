// A body as stages, each a program or a node that the host runs. At first there is one. It is cut wherever a shape
// turns out to depend on what kernels compute.
#pragma once

#include <list>
#include <random>

#include "graph/executor.hpp"
#include "graph/onnx/import.hpp"

namespace bitlathe::graph::onnx {

using Values = std::map<std::string, Array>;

// Hold the executor's mutex for each call.
class Pipeline {
 public:
  // No other pipeline of the executor has the label.
  Pipeline(const File& file, const Body& body, Executor& executor, std::string label = {});

  // `values` has the body's inputs, and what it takes from outside.
  std::vector<Array> run(Values values, const RunOptions& options);

  // Plans for arrays that have no data, as far as that goes. Returns whether it went to the end.
  bool prepare(const Values& values);

 private:
  struct Stage {
    std::size_t begin;  // among the nodes
    std::size_t end;
    Excerpt excerpt;
    Program program = {};
    bool is_on_host = false;  // then it is one node, with these
    std::map<std::string, std::unique_ptr<Pipeline>> subgraphs = {};
    Values constants = {};  // among its inputs
  };
  using Stages = std::list<Stage>;

  Stage stage_of(std::size_t begin, std::size_t end, bool is_last) const;
  Stages::iterator cut(Stages::iterator stage, const NeedsCut& need);
  std::vector<Input> inputs_of(const Stage& stage, const Values& values);
  std::vector<Array> run_on_host(const Stage& stage, const Values& values, const RunOptions& options);

  const File* file_;
  const Body* body_;
  Executor* executor_;
  std::string label_;
  std::map<std::string, std::size_t> last_uses_;  // among the nodes; past them, for an output
  Stages stages_;
  std::string first_cut_;  // what it was made for
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the first is for operators that have a seed
  std::array<std::mt19937_64, 2> generators_{std::mt19937_64(), std::mt19937_64(std::random_device()())};
  std::array<std::uint64_t, 2> drawn_ = {};
};

}  // namespace bitlathe::graph::onnx
