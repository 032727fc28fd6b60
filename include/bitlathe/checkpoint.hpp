#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <variant>

#include "bitlathe/array.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

// A quantized layer's key is its module's name, without ".weight".
using Tensors = std::map<std::string, std::variant<Weight, Array>>;

// Reads a model's folder, a safetensors file or a GGUF file. Codes are kept as they are.
Tensors load(const std::filesystem::path& path, std::string_view device = "cpu");

// Writes a safetensors file that suits every device. The old file stays whole until the new one is.
void save(const std::filesystem::path& path, const Tensors& tensors);

}  // namespace bitlathe
