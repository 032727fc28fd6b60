#pragma once

#include "graph/onnx/file.hpp"

namespace bitlathe::graph::onnx {

// Expands the nodes whose rules ask for that, and then makes true what Node, Body and File say of their order.
void arrange(File& file);

}  // namespace bitlathe::graph::onnx
