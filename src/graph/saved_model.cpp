// A saved model is a safetensors file. Each name is a word, the hash of the bytes, and perhaps a label:
//
//   model 2             the options as lines of text: the dtype, and the weights' format or nothing. 2 is the version
//   onnx LOCATION       the ONNX file, with no location, and each file of external data that it still needs
//   tensor NAME         the bytes of an initializer, which the ONNX file then only describes
//   rounded PART NAME   in the place of those, a part of its Weight: a line with its dtype and shape, then its bytes
//   transposed NAME     no bytes: that Weight's rows are the initializer's columns
//   kernel KEY          a binary, under its device's key for it
//   plan N              int64s: the form and the numbers of the Nth call that a plan was made for
//
// So any release can run it on any device; kernels and plans that do not suit are not used. Version 1 has the ONNX file
// whole, and in the place of plans the words `shape` and `values`, which served only its own release's kernels.
#include <algorithm>

#include "base/support/error.hpp"
#include "base/support/hash.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/checkpoint.hpp"
#include "checkpoints/safetensors.hpp"
#include "graph/model.hpp"
#include "weights/saving.hpp"

namespace bitlathe {
namespace {

constexpr std::string_view version = "2";
constexpr std::size_t hash_size = 32;

Array bytes_with(std::string_view letters) {
  const Array array = host_array(DType::uint8, {std::ssize(letters)});
  letters.copy(static_cast<char*>(array.view.data), letters.size());
  return array;
}

ModelParts read_entries(const std::filesystem::path& path) {
  checkpoints::Entries entries;
  try {
    checkpoints::read_safetensors(std::make_shared<checkpoints::FileImage>(path), entries);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::system) throw;
    throw value_error("'{}' is damaged, or is no saved model (an ONNX file needs compile_model): {}", path.string(),
                      error.what());
  }
  ModelParts found;
  for (const auto& [name, entry] : entries) {
    const std::size_t gap = name.find(' ');
    if (gap == std::string::npos || name.size() < gap + hash_size + 2 || entry.array.view.dtype != DType::uint8 ||
        entry.array.view.shape.size() != 1)
      throw value_error("'{}' is no saved model", path.string());
    const Array bytes = open_array(entry);
    if (name.substr(gap + 1, hash_size) != hash(letters_in(bytes)))
      throw value_error("'{}' is damaged: the bytes of '{}' have changed", path.string(), name);
    found[name.substr(0, gap)][name.substr(gap + hash_size + 2)] = bytes;
  }
  return found;
}

Array bytes_of_array(const Array& array) {
  return {{array.view.data, DType::uint8, {bytes_of(array.view)}, {1}}, array.memory};
}

void add_rounded(ModelParts& parts, const std::string& name, const graph::RoundedMatrix& matrix) {
  for (const auto& [part, array] : parts_of(source_of(matrix.weight))) {
    const std::string shape = join(array.view.shape, "x", [](std::int64_t extent) { return std::to_string(extent); });
    parts["rounded"][text("{} {}", part, name)] =
        bytes_with(text("{} {}\n{}", name_of(array.view.dtype), shape, letters_in(array)));
  }
  if (matrix.is_transposed) parts["transposed"][name] = bytes_with("");
}

std::optional<Array> array_in(std::string_view entry) {
  const std::string_view line = entry.substr(0, entry.find('\n'));
  const std::size_t gap = std::min(line.find(' '), line.size());
  const std::optional<DType> dtype = find_dtype(line.substr(0, gap));
  const std::optional<Shape> shape = gap + 1 < line.size() ? parse_shape(line.substr(gap + 1)) : Shape{};
  if (!dtype || !shape || element_count(*shape) * size_of(*dtype) != std::ssize(entry) - std::ssize(line) - 1)
    return {};
  Array array = host_array(*dtype, *shape);
  entry.substr(line.size() + 1).copy(static_cast<char*>(array.view.data), entry.size());
  return array;
}

std::optional<std::map<std::string, graph::onnx::Data>> initializers_in(ModelParts& entries) {
  std::map<std::string, graph::onnx::Data> stored;
  for (const auto& [name, bytes] : entries["tensor"]) stored[name].array = bytes;
  std::map<std::string, Parts> weights;
  for (const auto& [label, bytes] : entries["rounded"]) {
    const std::optional<Array> array = array_in(letters_in(bytes));
    if (!array) return std::nullopt;
    weights[label.substr(label.find(' ') + 1)][label.substr(0, label.find(' '))] = *array;
  }
  for (const auto& [name, parts] : weights)
    stored[name].rounded = {weight_from(parts, device_named("cpu")), entries["transposed"].contains(name)};
  return stored;
}

std::vector<graph::Outline> precedents_in(const std::map<std::string, Array>& plans) {
  std::vector<graph::Outline> precedents;
  while (plans.contains(std::to_string(precedents.size()))) {
    const std::string_view bytes = letters_in(plans.at(std::to_string(precedents.size())));
    Shape words(std::max<std::size_t>(bytes.size() / sizeof(std::int64_t), 2));
    bytes.copy(reinterpret_cast<char*>(words.data()), words.size() * sizeof words[0]);
    precedents.push_back({{words[0], words[1]}, {words.begin() + 2, words.end()}});
  }
  return precedents;
}

}  // namespace

// An initializer is left out where its Weight is all that plans have used of it, and one node all that reads it.
ModelParts parts_of(const CompiledModel& model) {
  const graph::Settings& settings = model.executor.settings;
  const graph::onnx::File& file = model.file;
  ModelParts parts;
  parts["model"][std::string(version)] =
      bytes_with(text("{}\n{}", name_of(settings.floats), settings.weights.value_or("")));
  const std::map<std::string, int> readers = file.readers();
  for (const auto& [name, data] : file.initializers) {
    if (data.is_nested) continue;
    const auto found = model.executor.plans.shared.rounded.find(name);
    const bool is_replaced = found != model.executor.plans.shared.rounded.end() && readers.at(name) == 1;
    if (data.rounded || is_replaced) {
      add_rounded(parts, name, data.rounded ? *data.rounded : found->second);
    } else if (data.array.view.data != nullptr) {  // one of a type that is not supported has none, and no reader
      parts["tensor"][name] = bytes_of_array(data.array);
    }
  }
  parts["onnx"][""] = bytes_with(without_initializers(file));
  for (const std::string& location : file.needed_parts) parts["onnx"][location] = file.parts.at(location);
  for (const auto& [form, numbers] : model.executor.plans.precedents()) {
    Shape words{static_cast<std::int64_t>(form.first), static_cast<std::int64_t>(form.second)};
    words.insert(words.end(), numbers.begin(), numbers.end());
    const std::string label = std::to_string(parts["plan"].size());
    parts["plan"][label] = bytes_with({reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]});
  }
  return parts;
}

void Model::save(const std::filesystem::path& path) const {
  for (const std::filesystem::path& source : compiled_->sources) check_not_source(path, source);
  const std::lock_guard lock(compiled_->executor.mutex);
  Device& device = *compiled_->executor.settings.device;
  ModelParts parts = parts_of(*compiled_);
  parts["kernel"] = compiled_->binaries;
  for (const auto& kernel : compiled_->executor.plans.all_kernels()) {
    if (device.is_host() && kernel->request.program.empty()) continue;  // the library has it built in
    const auto [key, code] = device.binary_for(kernel->on(device).kernel());
    if (!code.empty()) parts["kernel"][key] = bytes_with(code);
  }
  Tensors entries;
  for (const auto& [word, labelled] : parts) {
    for (const auto& [label, bytes] : labelled)
      entries.emplace(text("{} {} {}", word, hash(letters_in(bytes)), label), bytes);
  }
  bitlathe::save(path, entries);
}

Model Model::load(const std::filesystem::path& path, std::string_view device) {
  return Model(model_from(read_entries(path), path, {&device_named(device)}));
}

std::shared_ptr<CompiledModel> model_from(ModelParts entries, const std::filesystem::path& path,
                                          graph::Settings place) {
  if (entries["model"].size() != 1) throw value_error("'{}' is no saved model", path.string());
  if (const std::string& saved = entries["model"].begin()->first; saved != version && saved != "1")
    throw value_error("'{}' is a saved model of version {}; it needs a newer bitlathe", path.string(), saved);
  const auto damage = [&](std::string_view what) {
    return value_error("'{}' is damaged: it lacks {}", path.string(), what);
  };
  const std::string options(letters_in(entries["model"].begin()->second));
  const std::optional<DType> dtype = find_dtype(options.substr(0, options.find('\n')));
  if (!dtype) throw damage("its options");
  const std::string weights = options.substr(options.find('\n') + 1);
  const graph::Settings stored = settings_for({"cpu", weights.empty() ? std::nullopt : std::optional(weights), *dtype});
  graph::Settings settings = std::move(place);
  std::tie(settings.weights, settings.floats) = std::tie(stored.weights, stored.floats);
  for (const auto& [key, code] : entries["kernel"]) settings.device->offer({key, std::string(letters_in(code))});
  const auto open = [&](const std::string& location) {
    if (!entries["onnx"].contains(location)) throw damage("a part of the model");
    return entries["onnx"][location];
  };
  const auto initializers = initializers_in(entries);
  if (!initializers) throw damage("a part of a weight");
  auto compiled = std::make_shared<CompiledModel>(graph::onnx::read(path, open, *initializers), settings,
                                                  precedents_in(entries["plan"]));
  compiled->binaries = entries["kernel"];
  return compiled;
}

}  // namespace bitlathe
