#include "graph/model.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "base/types/format.hpp"
#include "runtime/queue/recording.hpp"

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

// Once each is known to have the type and the shape that the model declares.
graph::onnx::Values checked_inputs(const std::vector<Port>& ports, const NamedViews& inputs) {
  const auto refusal = [&](std::string_view fault) {
    return value_error("{}; the model's inputs are {}", fault, ports.empty() ? "none" : join(names_of(ports), ", "));
  };
  const auto is_given = [&](const Port& port) { return inputs.contains(port.name); };
  if (inputs.size() != ports.size() || !std::ranges::all_of(ports, is_given)) {
    for (const auto& [name, array] : inputs) {
      if (std::ranges::count(ports, name, &Port::name) == 0) throw refusal(text("there is no input '{}'", name));
    }
    throw refusal(text("the input '{}' is missing", std::ranges::find_if_not(ports, is_given)->name));
  }
  graph::onnx::Values values;
  for (const Port& port : ports) {
    const ArrayView& array = values[port.name].view = checked(port.name, inputs.at(port.name));
    if (const DType dtype = graph::onnx::type_numbered(port.type).dtype; array.dtype != dtype)
      throw type_error("{} is {}, but the model takes {}", port.name, name_of(array.dtype), name_of(dtype));
    const auto fits = [](std::int64_t declared, std::int64_t extent) { return declared < 0 || declared == extent; };
    if (port.shape && !std::ranges::equal(*port.shape, array.shape, fits))
      throw value_error("{} has shape {}, but the model takes {}", port.name, bracketed(array.shape),
                        declared_shape(port));
  }
  return values;
}

std::vector<std::optional<ArrayView>> checked_out(const std::vector<std::string>& names,
                                                  const std::map<std::string, std::size_t>& numbers,
                                                  const NamedViews& out, const Device& device) {
  std::vector<std::optional<ArrayView>> arrays(out.empty() ? 0 : names.size());
  std::multimap<const std::byte*, std::size_t> by_start;
  for (const auto& [name, given] : out) {
    if (!numbers.contains(name))
      throw value_error("there is no output '{}'; the model's outputs are {}", name, join(names, ", "));
    const std::size_t number = numbers.at(name);
    const ArrayView& array = arrays[number].emplace(checked(name, given));
    if (array.device != device.facts.memory)
      graph::is_on_host(text("the array for '{}'", name), array, device);  // which refuses another device
    if (!elements_are_distinct(array)) throw value_error("the elements of the array for '{}' overlap", name);
    if (bytes_of(array) > 0)
      by_start.emplace(static_cast<const std::byte*>(array.data) + extent_of(array).begin, number);
  }
  const auto overlap = [&](const auto& a, const auto& b) {
    return extents_overlap(*arrays[a.second], *arrays[b.second]);
  };
  if (const auto found = std::ranges::adjacent_find(by_start, overlap); found != by_start.end())
    throw value_error("the arrays for '{}' and '{}' overlap", names[found->second], names[std::next(found)->second]);
  return arrays;
}

}  // namespace

graph::Settings settings_for(const ModelOptions& options) {
  if (options.dtype != DType::float32 && options.dtype != DType::float16 && options.dtype != DType::bfloat16)
    throw type_error("dtype is {}, but must be float32, float16 or bfloat16", name_of(options.dtype));
  if (options.weights) format_named(*options.weights);
  return {&device_named(options.device), options.weights, options.dtype};
}

CompiledModel::CompiledModel(graph::onnx::File given, const graph::Settings& settings,
                             std::vector<graph::Outline> precedents)
    : file(std::move(given)), output_names(names_of(file.outputs)), executor(settings) {
  for (std::size_t i = 0; i < output_names.size(); ++i) output_numbers.emplace(output_names[i], i);
  graph::onnx::check(file);
  executor.plans.adopt(std::move(precedents));
  std::vector<Shape> shapes;
  for (const Port& port : file.inputs) {
    if (!port.shape || std::ranges::count(*port.shape, -1) > 0) return;
    shapes.push_back(*port.shape);
  }
  prepare(shapes);
}

CompiledModel::CompiledModel(const std::filesystem::path& path, const graph::Settings& settings)
    : CompiledModel(graph::onnx::read(path, graph::onnx::files_at(path)), settings) {
  for (const auto& [location, bytes] : file.parts)
    sources.push_back(absolute(location.empty() ? path : path.parent_path() / location));
}

bool CompiledModel::prepare(const std::vector<Shape>& shapes) {
  graph::onnx::Values values;
  for (const Port& port : file.inputs)
    values.emplace(port.name, Array{{nullptr, graph::onnx::type_numbered(port.type).dtype, shapes[values.size()]}, {}});
  const std::lock_guard lock(executor.mutex);
  return pipeline.prepare(values);
}

std::map<std::string, Array> CompiledModel::run(const NamedViews& inputs, const ModelRun& options,
                                                graph::Report* report) {
  using Ending = graph::RunOptions::Ending;
  const Device& device = *executor.settings.device;
  graph::onnx::Values values = checked_inputs(file.inputs, inputs);
  const std::vector<std::optional<ArrayView>> out = checked_out(output_names, output_numbers, options.out, device);
  if (!out.empty() && queue::is_recording()) throw value_error("a run with out cannot be recorded");
  bool is_on_host = true;
  for (const auto& [name, array] : values) is_on_host &= graph::is_on_host(name, array.view, device);
  const graph::RunOptions given{.stream = options.stream,
                                .home = graph::home_for(is_on_host, device),
                                .ending = options.wait ? Ending::waits : Ending::queues,
                                .out = out,
                                .out_names = output_names,
                                .pool = &executor.results,
                                .allocate = options.allocate};
  const std::lock_guard lock(executor.mutex);
  executor.report = report;
  executor.results.start_run();
  std::map<std::string, Array> named;
  try {
    for (auto name = output_names.begin(); Array & result : pipeline.run(std::move(values), given))
      named.emplace(*name++, std::move(result));
  } catch (const Error& error) {
    throw Error(error.kind(), error.what() + disagreement(file.inputs, inputs));
  }
  return named;
}

Model Model::compile(const std::filesystem::path& path, const ModelOptions& options) {
  return Model(std::make_shared<CompiledModel>(path, settings_for(options)));
}

std::vector<std::string> Model::inputs() const { return names_of(compiled_->file.inputs); }
std::vector<std::string> Model::outputs() const { return compiled_->output_names; }

std::map<std::string, Array> Model::run(const NamedViews& inputs, Stream stream) const {
  return compiled_->run(inputs, {.stream = stream});
}

std::map<std::string, Array> Model::run(const NamedViews& inputs, const ModelRun& options) const {
  return compiled_->run(inputs, options);
}

void Model::wait() const {
  const std::lock_guard lock(compiled_->executor.mutex);
  compiled_->executor.wait();
}

}  // namespace bitlathe
