#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/support/files.hpp"
#include "checkpoints/audit.hpp"

namespace bitlathe::checkpoints {

// There is no such dtype, so its bytes come as uint8, in an entry of this kind.
inline constexpr std::string_view e5m2_kind = "e5m2";

// Adds a file's tensors, and returns its metadata.
Settings read_safetensors(const std::shared_ptr<FileImage>& image, Entries& entries);

bool is_own_file(const Settings& metadata);
std::string command_that_wrote(const Settings& metadata);  // "quantize" or "run"; empty for any other file

// For a file with layers in another library's format, whose meaning the metadata could change.
void check_metadata(const Settings& metadata, const Entries& entries, const Audit& audit);

// Takes one tensor at a time. The file appears, whole, at `finish`.
class SafetensorsWriter {
 public:
  // The header comes first and is written last, so it needs its room: the sum of `room_for` each tensor.
  SafetensorsWriter(const std::filesystem::path& path, std::int64_t header_room, std::string_view command = {});
  static std::int64_t room_for(std::string_view name, std::size_t rank);

  void add(const std::string& name, const ArrayView& host_array);
  void finish();

 private:
  void append(const std::string& name, const ArrayView& dense);

  DraftFile file_;
  std::int64_t data_start_;
  std::int64_t data_size_ = 0;
  std::string header_;
  std::set<std::string> names_;
  std::vector<std::pair<std::string, Array>> ragged_;  // they would put later tensors out of alignment
};

}  // namespace bitlathe::checkpoints
