#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace bitlathe {

// The file's bytes. Throws if it cannot be read or is longer than `limit`.
std::string read_file(const std::filesystem::path& path, std::size_t limit);

// Readers see the old file or the whole new one, whenever the writer is killed.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

// A new private folder, removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace bitlathe
