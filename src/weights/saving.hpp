// Weights as the arrays that a file holds, and saving them.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "bitlathe/checkpoint.hpp"
#include "checkpoints/checkpoint.hpp"
#include "checkpoints/safetensors.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

using Parts = std::map<std::string, Array, std::less<>>;

// A weight as the host arrays that a file would hold, and back.
Parts parts_of(const WeightSource& source);
WeightSource source_of(const Parts& parts);
Weight weight_from(const Parts& parts, Device& device);

// The room that a weight's parts need in a header.
std::int64_t room_for_weight(const std::string& name, std::size_t rank);
void add_weight(checkpoints::SafetensorsWriter& writer, const std::string& name, const WeightSource& source);

// The output of a command, which the file names.
void save(const std::filesystem::path& path, const Tensors& tensors, std::string_view command);

}  // namespace bitlathe
