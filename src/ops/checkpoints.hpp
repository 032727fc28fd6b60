// Between checkpoints and devices.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "bitlathe/checkpoint.hpp"
#include "formats/checkpoint.hpp"
#include "formats/safetensors.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

using Parts = std::map<std::string, Array, std::less<>>;

// A copy, as the file may be replaced or cut short while the array is in use.
Array array_on(Device& device, const ArrayView& stored);

Tensors load(const formats::Entries& entries, Device& device);

// A weight as the host arrays that a file would hold, and back.
Parts parts_of(const WeightSource& source);
Weight weight_from(const Parts& parts, Device& device);

// The room that a weight's parts need in a header.
std::int64_t room_for_weight(const std::string& name, std::size_t rank);
void add_weight(formats::SafetensorsWriter& writer, const std::string& name, const WeightSource& source);

// Done with an entry's bytes.
void release_pages(const formats::Entry& entry);

}  // namespace bitlathe
