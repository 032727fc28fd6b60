#pragma once

#include "graph/onnx/file.hpp"

namespace bitlathe::graph::onnx {

// The operators that can be imported, in alphabetical order.
std::vector<std::string> supported_operators();

// Throws one error that lists all that the model needs and that is not supported.
void check(const File& file);

// Some of a body's nodes, and the names that they take and give.
struct Excerpt {
  std::span<const Node> nodes;
  std::vector<std::string> inputs = {};
  std::vector<std::string> outputs = {};
};

// Adds its tensors to a graph, and returns its outputs. May throw NeedsValues and NeedsCut.
std::vector<Tensor*> import(const File& file, const Excerpt& excerpt, Graph& graph, const std::vector<Tensor*>& inputs);

// Its values, on the host.
Array constant_named(const File& file, const std::string& name);

Error at_node(const Node& node, const Error& error);

}  // namespace bitlathe::graph::onnx
