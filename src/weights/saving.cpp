#include "weights/saving.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/layer.hpp"
#include "checkpoints/own.hpp"
#include "runtime/arrays.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {
namespace {

std::string part_name(const std::string& name, std::string_view part) {
  return text("{}{}{}", name, name.empty() ? "" : ".", part);
}

// What is written must come back under the same names.
void check_names(const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!std::holds_alternative<Weight>(tensor)) {
      if (name.ends_with(".bitlathe") && !tensors.contains(name.substr(0, name.rfind('.')) + ".codes"))
        throw value_error("the name '{}' is kept for the description of a weight", name);
      continue;
    }
    for (const std::string_view part : checkpoints::own_parts) {
      if (tensors.contains(part_name(name, part)))
        throw value_error("the name '{}' is kept for a part of the weight '{}'", part_name(name, part), name);
    }
  }
}

}  // namespace

Parts parts_of(const WeightSource& source) {
  const checkpoints::OwnParts parts(source.shape, source.scheme);
  for_each_slab(source.shape,
                [&](std::int64_t first_row, std::int64_t rows) { parts.put(first_row, source.slab(first_row, rows)); });
  return parts.arrays;
}

WeightSource source_of(const Parts& parts) {
  checkpoints::Layer layer;
  for (const auto& [name, array] : parts) {
    Array host = on_host(array.view, nullptr);
    if (!host.memory) host.memory = array.memory;
    layer.tensors[name].array = host.view.strides == row_major_strides(host.view.shape) ? host : dense_copy(host.view);
  }
  return read_own(layer);
}

Weight weight_from(const Parts& parts, Device& device) { return packed_on(device, source_of(parts)); }

std::int64_t room_for_weight(const std::string& name, std::size_t rank) {
  std::int64_t room = 0;
  for (const std::string_view part : checkpoints::own_parts)
    room += checkpoints::SafetensorsWriter::room_for(part_name(name, part), rank);
  return room;
}

void add_weight(checkpoints::SafetensorsWriter& writer, const std::string& name, const WeightSource& source) {
  for (const auto& [part, array] : parts_of(source)) writer.add(part_name(name, part), array.view);
}

void save(const std::filesystem::path& path, const Tensors& tensors) { save(path, tensors, {}); }

void save(const std::filesystem::path& path, const Tensors& tensors, std::string_view command) {
  check_names(tensors);
  std::int64_t room = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* array = std::get_if<Array>(&tensor);
    room += array != nullptr ? checkpoints::SafetensorsWriter::room_for(name, array->view.shape.size())
                             : room_for_weight(name, std::get<Weight>(tensor).shape().size());
  }
  checkpoints::SafetensorsWriter writer(path, room, command);
  for (const auto& [name, tensor] : tensors) {
    if (const auto* array = std::get_if<Array>(&tensor)) {
      writer.add(name, on_host(checked(name, array->view), nullptr).view);
    } else {
      add_weight(writer, name, source_of(std::get<Weight>(tensor)));
    }
  }
  writer.finish();
}

}  // namespace bitlathe
