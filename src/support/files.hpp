#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "bitlathe/error.hpp"

namespace bitlathe {

// "cannot read 'a': No such file or directory", from a value of errno.
Error file_error(std::string_view action, const std::filesystem::path& path, int code);

// The file's bytes. Throws if it cannot be read or is longer than `limit`.
std::string read_file(const std::filesystem::path& path, std::size_t limit);

// All the bytes, at a position of an open file. False, with errno, if that fails or the file ends before them.
bool read_at(int descriptor, std::int64_t position, std::span<std::byte> bytes);
bool write_at(int descriptor, std::int64_t position, std::string_view bytes);

// Readers see the old file or the whole new one, whenever the writer is killed.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

// The same for a file that is written in pieces. Until `commit` it has another name, and is removed if that never
// comes.
class DraftFile {
 public:
  explicit DraftFile(const std::filesystem::path& path, int mode = 0666);  // of a new file
  ~DraftFile();
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;

  void write(std::int64_t position, std::string_view bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::string draft_;
  int descriptor_;
};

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
