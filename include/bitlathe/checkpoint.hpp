#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "bitlathe/array.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

// A quantized layer's key is its module's name, without ".weight".
using Tensors = std::map<std::string, std::variant<Weight, Array>>;

// In bytes. What fits none of them is read from its file again at each use.
struct LoadLimits {
  std::optional<std::int64_t> memory = {};  // the device's
  std::optional<std::int64_t> host = {};    // pinned and compressed RAM: by default half of it for a GPU, else none
  std::optional<std::int64_t> disk = {};    // in the cache's folder
};

// Reads a model's folder, a safetensors file or a GGUF file. Codes are kept as they are. With limits, weights move
// between the tiers as they are used. A setting or a side tensor that is not understood is refused, unless one of the
// patterns in `ignore` names it.
Tensors load(const std::filesystem::path& path, std::string_view device = "cpu", const LoadLimits& limits = {},
             const std::vector<std::string>& ignore = {});

// Writes a safetensors file that suits every device. The old file stays whole until the new one is.
void save(const std::filesystem::path& path, const Tensors& tensors);

}  // namespace bitlathe
