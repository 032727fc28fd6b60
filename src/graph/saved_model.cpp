// A saved model is a safetensors file. Each name is a word, the hash of the bytes, and perhaps a label:
//
//   model 1       the options as lines of text: the dtype, and the weights' format or nothing. 1 is the version
//   onnx LOCATION the ONNX file, with no location, and each file of its external data
//   kernel KEY    a binary, under its device's key for it
//   shape N I     the shape of input I of the Nth set of inputs that needed new kernels
//   values N I    its bytes, if a shape depends on them
//
// The ONNX file is whole, so any release can run it on any device; kernels that do not suit are not used.
#include "base/support/error.hpp"
#include "base/support/hash.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/checkpoint.hpp"
#include "checkpoints/safetensors.hpp"
#include "graph/model.hpp"

namespace bitlathe {
namespace {

constexpr std::string_view version = "1";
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

}  // namespace

ModelParts parts_of(const graph::onnx::File& file, const ModelOptions& options,
                    const std::vector<graph::Program::Outline>& outlines) {
  ModelParts parts{{"onnx", file.parts}};
  const auto add = [&](const char* word, const std::string& label, const Array& bytes) { parts[word][label] = bytes; };
  add("model", std::string(version), bytes_with(text("{}\n{}", name_of(options.dtype), options.weights.value_or(""))));
  for (std::size_t n = 0; n < outlines.size(); ++n) {
    for (int i = 0; const Array& input : outlines[n]) {
      const Shape& shape = input.view.shape;
      const std::string label = text("{} {}", n, i++);
      add("shape", label, bytes_with({reinterpret_cast<const char*>(shape.data()), shape.size() * sizeof shape[0]}));
      if (input.view.data != nullptr) add("values", label, bytes_with(letters_in(input)));
    }
  }
  return parts;
}

void Model::save(const std::filesystem::path& path) const {
  for (const std::filesystem::path& source : compiled_->sources) check_not_source(path, source);
  const graph::Settings& settings = compiled_->program.settings();
  const graph::Program::History history = compiled_->program.history();
  ModelParts parts =
      parts_of(compiled_->file, {.weights = settings.weights, .dtype = settings.floats}, history.outlines);
  for (const Executable* kernel : history.kernels) {
    const auto [key, code] = settings.device->binary_for(kernel->kernel());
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
  if (const std::string& saved = entries["model"].begin()->first; saved != version)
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
  auto compiled = std::make_shared<CompiledModel>(graph::onnx::read(path, open), settings);
  for (int n = 0; entries["shape"].contains(text("{} 0", n)); ++n) {
    graph::Program::Outline outline;
    for (const graph::onnx::Port& port : compiled->file.inputs) {
      const std::string label = text("{} {}", n, outline.size());
      if (!entries["shape"].contains(label)) throw damage("a shape");
      const std::string_view extents = letters_in(entries["shape"][label]);
      Shape shape(extents.size() / sizeof(std::int64_t));
      extents.copy(reinterpret_cast<char*>(shape.data()), shape.size() * sizeof shape[0]);
      ArrayView& view =
          outline.emplace_back(Array{{nullptr, graph::onnx::type_numbered(port.type).dtype, shape}, {}}).view;
      if (!entries["values"].contains(label)) continue;
      view.data = entries["values"][label].view.data;
      view = checked(port.name, view);
      if (bytes_of(view) != entries["values"][label].view.shape[0]) throw damage("an input's values");
    }
    compiled->program.prepare(outline);
  }
  return compiled;
}

}  // namespace bitlathe
