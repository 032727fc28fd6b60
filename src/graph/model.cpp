#include "graph/model.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "base/types/format.hpp"
#include "graph/onnx/import.hpp"

namespace bitlathe {
namespace {

using graph::onnx::Port;

std::vector<std::string> names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name);
  return names;
}

std::string declared_shape(const Port& port) {
  std::vector<std::string> extents;
  for (const std::int64_t extent : *port.shape) {
    const std::string& symbol = port.symbols[extents.size()];
    extents.push_back(extent >= 0 ? std::to_string(extent) : symbol.empty() ? "any" : symbol);
  }
  return text("[{}]", join(extents, ", "));
}

// Exporters give one name to extents that may differ, so this is only a hint for a run that has failed.
std::string disagreement(const std::vector<Port>& ports, const NamedViews& inputs) {
  std::map<std::string, std::pair<std::int64_t, std::string>> seen;
  for (const Port& port : ports) {
    for (std::size_t axis = 0; axis < port.symbols.size(); ++axis) {
      const std::string& symbol = port.symbols[axis];
      const std::int64_t extent = inputs.at(port.name).shape[axis];
      const auto& [first, where] = seen.try_emplace(symbol, extent, port.name).first->second;
      if (!symbol.empty() && first != extent)
        return text("; {} is {} in {}, but {} in {}", symbol, first, where, extent, port.name);
    }
  }
  return {};
}

}  // namespace

graph::Settings settings_for(const ModelOptions& options) {
  if (options.dtype != DType::float32 && options.dtype != DType::float16 && options.dtype != DType::bfloat16)
    throw type_error("dtype is {}, but must be float32, float16 or bfloat16", name_of(options.dtype));
  if (options.weights) format_named(*options.weights);
  return {&device_named(options.device), options.weights, options.dtype};
}

CompiledModel::CompiledModel(graph::onnx::File given, const graph::Settings& settings)
    : file(std::move(given)),
      program(settings, names_of(file.inputs), std::bind_front(graph::onnx::import, std::cref(file))) {
  graph::onnx::check(file);
  graph::Program::Outline inputs;
  for (const Port& port : file.inputs) {
    if (!port.shape || std::ranges::count(*port.shape, -1) > 0) return;
    inputs.push_back({{nullptr, graph::onnx::type_numbered(port.type).dtype, *port.shape}, {}});
  }
  program.prepare(inputs);
}

CompiledModel::CompiledModel(const std::filesystem::path& path, const graph::Settings& settings)
    : CompiledModel(graph::onnx::read(path, graph::onnx::files_at(path)), settings) {
  for (const auto& [location, bytes] : file.parts)
    sources.push_back(absolute(location.empty() ? path : path.parent_path() / location));
}

std::vector<graph::Input> CompiledModel::in_order(const NamedViews& inputs) const {
  const auto refusal = [&](std::string_view fault) {
    return value_error("{}; the model's inputs are {}", fault,
                       file.inputs.empty() ? "none" : join(names_of(file.inputs), ", "));
  };
  for (const auto& [name, array] : inputs) {
    if (std::ranges::count(file.inputs, name, &Port::name) == 0) throw refusal(text("there is no input '{}'", name));
  }
  std::vector<graph::Input> ordered;
  for (const Port& port : file.inputs) {
    if (!inputs.contains(port.name)) throw refusal(text("the input '{}' is missing", port.name));
    const ArrayView array = checked(port.name, inputs.at(port.name));
    if (const DType dtype = graph::onnx::type_numbered(port.type).dtype; array.dtype != dtype)
      throw type_error("{} is {}, but the model takes {}", port.name, name_of(array.dtype), name_of(dtype));
    const auto fits = [](std::int64_t declared, std::int64_t extent) { return declared < 0 || declared == extent; };
    if (port.shape && !std::ranges::equal(*port.shape, array.shape, fits))
      throw value_error("{} has shape {}, but the model takes {}", port.name, bracketed(array.shape),
                        declared_shape(port));
    ordered.emplace_back(array);
  }
  return ordered;
}

Model Model::compile(const std::filesystem::path& path, const ModelOptions& options) {
  return Model(std::make_shared<CompiledModel>(path, settings_for(options)));
}

std::vector<std::string> Model::inputs() const { return names_of(compiled_->file.inputs); }
std::vector<std::string> Model::outputs() const { return names_of(compiled_->file.outputs); }

std::map<std::string, Array> Model::run(const NamedViews& inputs, Stream stream) const {
  std::map<std::string, Array> named;
  auto port = compiled_->file.outputs.begin();
  const std::vector<graph::Input> ordered = compiled_->in_order(inputs);
  try {
    for (Array& result : compiled_->program.run(ordered, stream)) named[port++->name] = std::move(result);
  } catch (const Error& error) {
    throw Error(error.kind(), error.what() + disagreement(compiled_->file.inputs, inputs));
  }
  return named;
}

}  // namespace bitlathe
