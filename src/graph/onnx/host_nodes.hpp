// What the host runs: Loop, Scan, an If whose branch has several stages, and the operators that select or sort.
#pragma once

#include "graph/onnx/file.hpp"
#include "graph/ports.hpp"

namespace bitlathe::graph::onnx {

struct HostNode {
  const Node* node;
  Device* device;
  RunOptions options;
  std::vector<std::optional<Array>> inputs = {};
  std::function<std::vector<Array>(const std::string& attribute, const std::vector<Array>& arguments)> run_subgraph =
      {};

  static bool can_run(const Node& node);
  [[nodiscard]] std::vector<Array> run() const;
};

}  // namespace bitlathe::graph::onnx
