// What a folder or a file holds, before any of it is on a device.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "formats/settings.hpp"
#include "support/mapped_file.hpp"
#include "types/weight_source.hpp"

namespace bitlathe::formats {

// A quantized layer, or else a plain array.
struct Entry {
  std::string file;
  std::string kind;                                // how it is stored: "gptq", "Q4_K" or "float16"
  std::vector<std::span<const std::byte>> bytes;   // in mapped files
  Array array = {};                                // it may be unaligned, and must not be written
  std::function<WeightSource()> open = {};         // checks a layer's tensors; empty for an array
  std::int64_t experts = 0;                        // of a stack. Once that has opened,
  std::function<Entry(std::int64_t)> expert = {};  // each can be read alone

  [[nodiscard]] std::int64_t stored_size() const;
};

using Entries = std::map<std::string, Entry, std::less<>>;

struct Checkpoint {
  Entries entries;
  Settings config = {};    // a config.json
  Settings metadata = {};  // a GGUF file's
  std::vector<MappedFile> files = {};
};

// For "model-00002-of-00003.gguf" all three, and for a name with no such numbers itself.
std::vector<std::filesystem::path> numbered_like(const std::filesystem::path& file);

// A folder, a safetensors file or their index, or a GGUF file.
Checkpoint open_checkpoint(const std::filesystem::path& path);

// The entry's weight, whose errors name it and its file.
WeightSource open_weight(std::string_view name, const Entry& entry);

// One of the equal parts of a tensor along its first axis, which stays.
Entry slice_of(Entry tensor, std::int64_t number);

void add_entry(Entries& entries, std::string name, Entry entry);

// Finds the quantized layers among a file's tensors, and puts each in the place of its parts. `quantization` is a
// quantization_config, and may be absent. In a file that `is_own`, the names of other formats mean nothing.
void gather_layers(Entries& entries, const Settings& quantization, bool is_own);

}  // namespace bitlathe::formats
