// The settings that say how a folder's layers are quantized.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoints/audit.hpp"

namespace bitlathe::checkpoints {

struct Quantization {
  Settings config = {};     // absent if there is none
  std::string method = {};  // its quant_method
  Settings rotation = {};   // GPTQModel's
};

inline constexpr std::string_view own_method = "bitlathe";

// From a config.json, or from the files that older quantizers keep beside it. Throws if any has an unknown setting.
Quantization quantization_of(const Settings& config, const std::filesystem::path& folder, const Audit& audit);

// What the config.json of a folder with our own weights has beside the model's settings.
Settings own_folder_settings();

}  // namespace bitlathe::checkpoints
