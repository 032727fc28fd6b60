// The extents that a model's inputs leave open, as a user sets them: "batch=8".
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/onnx/file.hpp"

namespace bitlathe::graph {

using Extents = std::map<std::string, std::int64_t>;

Extents extents_named(const std::vector<std::string>& settings, const std::vector<onnx::Port>& ports);

// One that is not named is 1.
Shape shape_with(const Extents& extents, const onnx::Port& port);

}  // namespace bitlathe::graph
