// How to hold a file that someone else may change. It is never mapped, as a mapping shows each later write and ends
// the process when the file shrinks. It stays open, so one that is deleted or replaced by name still serves.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/support/files.hpp"
#include "bitlathe/array.hpp"

namespace bitlathe {

class InputFile {
 public:
  explicit InputFile(std::filesystem::path given);

  const std::filesystem::path path;

  [[nodiscard]] std::int64_t size() const { return stamp_[0]; }

  // Each gives the bytes that the file had when it was opened, or throws.
  void read(std::int64_t position, std::span<std::byte> to) const;
  [[nodiscard]] std::string head(std::int64_t most) const;
  [[nodiscard]] Array contents() const;  // of uint8

 private:
  Descriptor descriptor_;
  std::array<std::int64_t, 3> stamp_;  // its size, and the seconds and nanoseconds of its last change
};

}  // namespace bitlathe
