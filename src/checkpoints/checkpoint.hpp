// What a folder or a file holds, before any of it is on a device.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "checkpoints/audit.hpp"
#include "checkpoints/entry.hpp"
#include "checkpoints/remote.hpp"
#include "checkpoints/settings.hpp"

namespace bitlathe::checkpoints {

struct Checkpoint {
  std::filesystem::path folder;
  Entries entries = {};
  Settings config = {};    // a config.json
  Settings metadata = {};  // a GGUF file's
};

// For "model-00002-of-00003.gguf" all three, and for a name with no such numbers itself.
std::vector<std::filesystem::path> numbered_like(const std::filesystem::path& file);

// A folder, a safetensors file or their index, or a GGUF file. With a mirror, the path lies in its folder.
Checkpoint open_checkpoint(const std::filesystem::path& path, const Audit& audit = {},
                           const std::shared_ptr<Mirror>& mirror = nullptr);

}  // namespace bitlathe::checkpoints
