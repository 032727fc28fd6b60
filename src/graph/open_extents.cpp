#include "graph/open_extents.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"

namespace bitlathe::graph {

Extents extents_named(const std::vector<std::string>& settings, const std::vector<onnx::Port>& ports) {
  Extents extents;
  for (const std::string& setting : settings) {
    const std::size_t sign = setting.rfind('=');
    const std::string name = setting.substr(0, sign);
    const auto extent = sign == std::string::npos ? std::nullopt : parse_integer(normalized(setting.substr(sign + 1)));
    if (!extent || extent < 0) throw value_error("--dim takes NAME=EXTENT, not '{}'", setting);
    if (name.empty() ||
        std::ranges::none_of(ports, [&](const onnx::Port& port) { return std::ranges::count(port.symbols, name) > 0; }))
      throw value_error("no input of the model has a dimension called '{}'", name);
    extents[name] = *extent;
  }
  return extents;
}

Shape shape_with(const Extents& extents, const onnx::Port& port) {
  if (!port.shape) throw value_error("the model gives no shape for '{}'", port.name);
  Shape shape = *port.shape;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] < 0) shape[i] = extents.contains(port.symbols[i]) ? extents.at(port.symbols[i]) : 1;
  }
  return shape;
}

}  // namespace bitlathe::graph
