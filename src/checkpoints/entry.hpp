// One tensor or quantized layer of a checkpoint. Its bytes stay in the file until it is opened.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/types/weight_source.hpp"
#include "checkpoints/file_image.hpp"

namespace bitlathe::checkpoints {

struct StoredBytes {
  std::shared_ptr<FileImage> image;
  std::span<const std::byte> bytes;
  bool are_codes = false;  // then they are needed only for the weight's rows
};

// A quantized layer, or else a plain array.
struct Entry {
  std::string file;
  std::string kind;  // how it is stored: "gptq", "Q4_K" or "float16"
  std::vector<StoredBytes> stored;
  Array array = {};                                // its data is blank but through `open_array`
  std::function<WeightSource()> open = {};         // checks a layer's tensors, which are loaded; empty for an array
  std::int64_t experts = 0;                        // of a stack. Once that has opened,
  std::function<Entry(std::int64_t)> expert = {};  // each can be read alone

  [[nodiscard]] std::int64_t stored_size() const;
};

using Entries = std::map<std::string, Entry, std::less<>>;

void add_entry(Entries& entries, std::string name, Entry entry);

// Each reads the entry's bytes, and its result holds them. An array may be unaligned, and must not be written. A
// weight's errors name it and its file.
Array open_array(const Entry& entry);
WeightSource open_weight(std::string_view name, const Entry& entry);

// A weight's shape and scheme, for which its codes are not read. It gives no rows.
WeightSource describe_weight(std::string_view name, const Entry& entry);

// For a part of an entry that is being opened.
WeightSource loaded_weight(std::string_view name, const Entry& entry);

std::string digest_of(const Entry& entry);  // while it is open

// One of the equal parts of a tensor along its first axis, which stays.
Entry slice_of(Entry tensor, std::int64_t number);

}  // namespace bitlathe::checkpoints
