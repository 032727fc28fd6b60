// A checkpoint's file as a range of addresses, so that tensors can point into it. The range is blank, but for the parts
// that someone has loaded. So a file may be larger than memory, remote, or changed while it is in use.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "base/support/input_file.hpp"

namespace bitlathe::checkpoints {

using ReadAt = std::function<void(std::int64_t position, std::span<std::byte> to)>;

inline constexpr std::uint64_t largest_header = 128 << 20;

class FileImage : public std::enable_shared_from_this<FileImage> {
 public:
  // With `remote`, the file has only the header, and that gives the rest.
  explicit FileImage(const std::filesystem::path& path, ReadAt remote = {});
  FileImage(const FileImage&) = delete;
  FileImage& operator=(const FileImage&) = delete;
  ~FileImage();

  const InputFile file;

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

  // The part has the file's bytes for as long as the result is held. Threads may load parts at once.
  [[nodiscard]] std::shared_ptr<void> load(std::span<const std::byte> part);

  // Copies a part straight to where it is wanted, which spares the pages of `load`.
  void read(std::span<const std::byte> part, std::byte* to) const;

  [[nodiscard]] bool is_local() const { return !remote_; }

 private:
  void count_holders(std::int64_t begin, std::int64_t end, int change);

  ReadAt remote_;
  std::span<std::byte> bytes_;
  std::mutex mutex_;
  std::map<std::int64_t, int> holders_{{0, 0}};  // of the pages from each position to the next; neighbours share one
};

}  // namespace bitlathe::checkpoints
