#include "ops/checkpoints.hpp"

#include <algorithm>
#include <mutex>

#include "formats/layer.hpp"
#include "formats/own.hpp"
#include "ops/arrays.hpp"
#include "ops/packed_weight.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "support/error.hpp"
#include "support/integers.hpp"
#include "support/mapped_file.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"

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
    for (const std::string_view part : formats::own_parts) {
      if (tensors.contains(part_name(name, part)))
        throw value_error("the name '{}' is kept for a part of the weight '{}'", part_name(name, part), name);
    }
  }
}

}  // namespace

Array array_on(Device& device, const ArrayView& stored) {
  constexpr std::int64_t run = 4 << 20;
  Array array = new_array(device, stored.dtype, stored.shape);
  const std::int64_t size = bytes_of(stored);
  cpu::parallel_for(ceil_div(size, run), [&](std::int64_t i) {
    device.upload(static_cast<std::byte*>(array.view.data) + i * run,
                  static_cast<const std::byte*>(stored.data) + i * run, std::min(run, size - i * run),
                  device.thread_stream());
  });
  return array;
}

void release_pages(const formats::Entry& entry) {
  for (const std::span<const std::byte> part : entry.bytes) release_pages(part);
}

// Threads take whole tensors, except for those so large that one thread would hold up the rest.
Tensors load(const formats::Entries& entries, Device& device) {
  Tensors tensors;
  std::mutex mutex;
  const auto load_one = [&](const std::string& name, const formats::Entry& entry) {
    using Tensor = Tensors::mapped_type;
    Tensor tensor =
        entry.open ? Tensor(packed_on(device, open_weight(name, entry))) : Tensor(array_on(device, entry.array.view));
    release_pages(entry);
    const std::scoped_lock lock(mutex);
    tensors.emplace(name, std::move(tensor));
  };
  std::int64_t total = 0;
  for (const auto& [name, entry] : entries) total += entry.stored_size();
  std::vector<const formats::Entries::value_type*> small;
  for (const auto& pair : entries) {
    if (pair.second.stored_size() > total / cpu::thread_count() / 4) {
      load_one(pair.first, pair.second);
    } else {
      small.push_back(&pair);
    }
  }
  cpu::parallel_for(std::ssize(small), [&](std::int64_t i) { load_one(small[i]->first, small[i]->second); });
  return tensors;
}

Tensors load(const std::filesystem::path& path, std::string_view device) {
  Device& destination = device_named(device);
  return load(formats::open_checkpoint(path).entries, destination);
}

Parts parts_of(const WeightSource& source) {
  const formats::OwnParts parts(source.shape, source.scheme);
  for_each_slab(source.shape,
                [&](std::int64_t first_row, std::int64_t rows) { parts.put(first_row, source.slab(first_row, rows)); });
  return parts.arrays;
}

Weight weight_from(const Parts& parts, Device& device) {
  formats::Layer layer;
  for (const auto& [name, array] : parts) {
    const Array host = on_host(array.view, nullptr);
    layer.tensors[name].array = host.view.strides == row_major_strides(host.view.shape) ? host : dense_copy(host.view);
  }
  return packed_on(device, read_own(layer));
}

std::int64_t room_for_weight(const std::string& name, std::size_t rank) {
  std::int64_t room = 0;
  for (const std::string_view part : formats::own_parts)
    room += formats::SafetensorsWriter::room_for(part_name(name, part), rank);
  return room;
}

void add_weight(formats::SafetensorsWriter& writer, const std::string& name, const WeightSource& source) {
  for (const auto& [part, array] : parts_of(source)) writer.add(part_name(name, part), array.view);
}

void save(const std::filesystem::path& path, const Tensors& tensors) {
  check_names(tensors);
  std::int64_t room = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* array = std::get_if<Array>(&tensor);
    room += array != nullptr ? formats::SafetensorsWriter::room_for(name, array->view.shape.size())
                             : room_for_weight(name, std::get<Weight>(tensor).shape().size());
  }
  formats::SafetensorsWriter writer(path, room);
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
