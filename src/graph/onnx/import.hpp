#pragma once

#include "graph/graph.hpp"
#include "graph/onnx/file.hpp"

namespace bitlathe::graph::onnx {

// The operators that can be imported, in alphabetical order.
std::vector<std::string> supported_operators();

// Throws one error that lists all that the model needs and that is not supported. If its inputs' shapes are fixed, it
// throws for any other fault too.
void check(const File& file);

// Adds the model's tensors to a graph, and returns its outputs. May throw NeedsValues.
std::vector<Tensor*> import(const File& file, Graph& graph, const std::vector<Tensor*>& inputs);

}  // namespace bitlathe::graph::onnx
