#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace bitlathe {

// A file's bytes, to be read. They stay mapped while `owner` is held.
struct MappedFile {
  explicit MappedFile(const std::filesystem::path& path);

  std::span<const std::byte> bytes;
  std::shared_ptr<void> owner;
};

// Takes part of a mapped file out of this process's memory. It comes back when it is read.
void release_pages(std::span<const std::byte> part);

}  // namespace bitlathe
