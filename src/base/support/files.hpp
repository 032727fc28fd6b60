#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bitlathe/error.hpp"

namespace bitlathe {

// "cannot read 'a': No such file or directory", from a value of errno.
Error file_error(std::string_view action, const std::filesystem::path& path, int code);

// Owns what `open` has returned, which may be -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept { return std::swap(number_, other.number_), *this; }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

// The bytes of a file or a pipe. Throws if it cannot be read or is longer than `limit`. `check_start` sees the first
// 64 KiB before more are read.
std::string read_file(const std::filesystem::path& path, std::size_t limit,
                      const std::function<void(std::string_view)>& check_start = {});

// All the bytes, at a position of an open file. False, with errno, if that fails or the file ends before them.
bool read_at(int descriptor, std::int64_t position, std::span<std::byte> bytes);
bool write_at(int descriptor, std::int64_t position, std::string_view bytes);

// A broken link counts, so that it is reported and not skipped.
bool is_there(const std::filesystem::path& path);

// Whether it is a pipe, a device or a name such as /dev/stdout. Those are written to, and never replaced.
bool is_stream(const std::filesystem::path& path);

// Throws if writing `output` would replace `source`.
void check_not_source(const std::filesystem::path& output, const std::filesystem::path& source);

// Lists the files that any thread reads while it lives. There may be one at a time.
class FilesRead {
 public:
  FilesRead();
  FilesRead(const FilesRead&) = delete;
  FilesRead& operator=(const FilesRead&) = delete;
  ~FilesRead();

  static void note(const std::filesystem::path& path);
  [[nodiscard]] std::vector<std::filesystem::path> paths() const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::filesystem::path> paths_;
};

// Readers see the old file or the whole new one, whenever the writer is killed. A link is replaced, and what it pointed
// to is left as it is. `mode` is that of a new file.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes, int mode = 0666);

// The same for a file that is written in pieces. Until `commit` it has no name, so nothing is left if that never comes.
// On a file system that cannot do that, such as NFS, it has one that ends in ".tmp" until it is destroyed.
class DraftFile {
 public:
  explicit DraftFile(const std::filesystem::path& path, int mode = 0666);
  ~DraftFile();
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;

  void write(std::int64_t position, std::string_view bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  Descriptor descriptor_;
  bool is_named_ = false;
};

// Makes it, for its owner alone, unless it is there.
void create_private_folder(const std::filesystem::path& path);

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
