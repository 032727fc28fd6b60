#include "weights/saving.hpp"

#include "arrays.hpp"
#include "checkpoints/checkpoint.hpp"
#include "checkpoints/choice.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/own.hpp"
#include "checkpoints/quantization_config.hpp"
#include "functions.hpp"
#include "weights/assembling.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::python {
namespace {

constexpr const char* layer_name = "bitlathe.Layer";

Tensors tensors_from(PyObject* tuple) {
  Tensors tensors;
  for (PyObject* item : items_of(tuple)) {
    const std::vector<PyObject*> parts = items_of(item);
    const std::string name = string_of("a tensor's name", parts.at(0));
    if (truth_of(parts.at(1))) {
      tensors.emplace(name, weight_of(parts.at(2)));
    } else {
      tensors.emplace(name, Array{view_of(name, parts.at(2)), nullptr});
    }
  }
  return tensors;
}

Reference save(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  const Tensors tensors = tensors_from(in[1]);
  without_lock([&] { bitlathe::save(path, tensors); });
  return none();
}

Reference chosen_modules(Arguments in) {
  return tuple_of(checkpoints::chosen_modules(patterns_of(in[0]), patterns_of(in[1]), patterns_of(in[2])),
                  [](const std::string& name) { return PyUnicode_FromString(name.c_str()); });
}

Reference matches_any(Arguments in) {
  return steal(PyBool_FromLong(checkpoints::matches_any(string_of("a name", in[0]), patterns_of(in[1])) ? 1 : 0));
}

Reference shards_of(Arguments in) {
  return tuple_of(checkpoints::numbered_like(string_of("a file's name", in[0])),
                  [](const std::filesystem::path& name) { return PyUnicode_FromString(name.c_str()); });
}

Reference gguf_vocabulary(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  const std::string json = without_lock([&] { return checkpoints::gguf_vocabulary(InputFile(path)); });
  return steal(PyUnicode_FromStringAndSize(json.data(), std::ssize(json)));
}

Reference own_folder_settings(Arguments /*none*/) {
  return steal(PyUnicode_FromString(checkpoints::own_folder_settings().text_form().c_str()));
}

Reference part_names(Arguments /*none*/) {
  return tuple_of(checkpoints::own_parts,
                  [](std::string_view name) { return PyUnicode_FromString(std::string(name).c_str()); });
}

Reference parts_of(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const Parts parts = without_lock([&] { return bitlathe::parts_of(source_of(weight)); });
  return tensors_tuple({parts.begin(), parts.end()});
}

Reference from_parts(Arguments in) {
  Parts parts;
  for (const auto& [name, tensor] : tensors_from(in[0])) parts[name] = std::get<Array>(tensor);
  const std::string device = string_of("the device", in[1]);
  return capsule(without_lock([&] { return weight_from(parts, device_named(device)); }), weight_name);
}

// The name, the shape and the handle of each, and then their biases, which a rotation changes. The codes stay in the
// files.
Reference quantized_layers(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  const checkpoints::Audit audit(patterns_of(in[1]));
  std::vector<std::pair<Layer, Shape>> layers;
  Tensors biases;
  without_lock([&] {
    const checkpoints::Entries entries = checkpoints::open_checkpoint(path, audit).entries;
    for (const Layer& layer : entries) {
      if (!layer.second.open) continue;
      layers.emplace_back(layer, describe_weight(layer.first, layer.second).shape);
      if (const auto bias = entries.find(layer.first + ".bias"); bias != entries.end())
        biases.emplace(bias->first, dense_copy(open_array(bias->second).view));
    }
  });
  const Reference described = tuple_of(layers, [](const auto& found) {
    return Py_BuildValue("sOO", found.first.first.c_str(), tuple_of(found.second, PyLong_FromLongLong).get(),
                         capsule(found.first, layer_name).get());
  });
  return steal(Py_BuildValue("OO", described.get(), tensors_tuple(biases).get()));
}

Cut cut_of(PyObject* tuple) {
  const std::vector<PyObject*> fields = items_of(tuple);
  const auto number = [&](std::size_t i) { return integer_of("a window's bound", fields.at(i)); };
  Cut cut{nullptr, number(1), number(2), number(3), number(4), number(5)};
  if (PyCapsule_IsValid(fields[0], layer_name) != 0) {
    cut.whole = &inside<Layer>(fields[0], layer_name);
  } else {
    cut.whole = weight_of(fields[0]);
  }
  return cut;
}

Reference assemble(Arguments in) {
  std::vector<std::vector<Cut>> experts;
  for (PyObject* cuts : items_of(in[0]))
    std::ranges::transform(items_of(cuts), std::back_inserter(experts.emplace_back()), cut_of);
  const bool is_stack = truth_of(in[1]);
  const bool interleave = truth_of(in[2]);
  const std::string device = string_of("the device", in[3]);
  const auto pack = [&] { return packed_on(device_named(device), assembled(experts, is_stack, interleave)); };
  return capsule(without_lock(pack), weight_name);
}

}  // namespace

Reference tensors_tuple(const Tensors& tensors) {
  return tuple_of(tensors, [](const Tensors::value_type& pair) {
    const auto* weight = std::get_if<Weight>(&pair.second);
    const Reference name = steal(PyUnicode_DecodeUTF8(pair.first.c_str(), std::ssize(pair.first), "backslashreplace"));
    const Reference held =
        weight != nullptr ? capsule(*weight, weight_name) : capsule(std::get<Array>(pair.second), array_name);
    return Py_BuildValue("OOO", name.get(), weight != nullptr ? Py_True : Py_False, held.get());
  });
}

std::vector<PyMethodDef> checkpoint_functions() {
  return {method<shards_of, 1>("shards_of"),
          method<gguf_vocabulary, 1>("gguf_vocabulary"),
          method<own_folder_settings, 0>("own_folder_settings"),
          method<matches_any, 2>("matches_any"),
          method<save, 2>("save"),
          method<chosen_modules, 3>("chosen_modules"),
          method<part_names, 0>("part_names"),
          method<parts_of, 1>("parts_of"),
          method<from_parts, 2>("from_parts"),
          method<quantized_layers, 2>("quantized_layers"),
          method<assemble, 4>("assemble"),
          {}};
}

}  // namespace bitlathe::python
