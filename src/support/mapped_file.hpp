#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace bitlathe {

// An open file's size, and the seconds and nanoseconds of its last change.
using Stamp = std::array<std::int64_t, 3>;
Stamp stamp_of(int descriptor);

// A file's bytes, to be read. They stay mapped while `owner` is held.
struct MappedFile {
  explicit MappedFile(std::filesystem::path given);

  std::filesystem::path path;
  Stamp stamp = {};
  std::span<const std::byte> bytes;
  std::shared_ptr<void> owner;
};

// Takes part of a mapped file out of this process's memory. It comes back when it is read.
void release_pages(std::span<const std::byte> part);

}  // namespace bitlathe
