#include "base/support/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/support/error.hpp"

namespace bitlathe {
namespace {

std::array<std::int64_t, 3> stamp_of(const Descriptor& descriptor, const std::filesystem::path& path) {
  struct stat facts{};
  if (!descriptor || fstat(descriptor.get(), &facts) != 0) throw file_error("read", path, errno);
  if (!S_ISREG(facts.st_mode)) throw value_error("'{}' is not a regular file", path.string());
  return {facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec};
}

}  // namespace

InputFile::InputFile(std::filesystem::path given)
    : path(std::move(given)),
      descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)),
      stamp_(stamp_of(descriptor_, path)) {
  FilesRead::note(path);
}

void InputFile::read(std::int64_t position, std::span<std::byte> to) const {
  const int failure = read_at(descriptor_.get(), position, to) ? 0 : errno;
  if (stamp_of(descriptor_, path) != stamp_)
    throw system_error("'{}' has changed since it was opened; load it again", path.string());
  if (failure != 0) throw file_error("read", path, failure);
}

std::string InputFile::head(std::int64_t most) const {
  std::string bytes(std::min(most, size()), '\0');
  read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Array InputFile::contents() const {
  const std::shared_ptr<std::byte[]> bytes(new std::byte[size()]);  // NOLINT(*-avoid-c-arrays): it is not zeroed
  read(0, {bytes.get(), static_cast<std::size_t>(size())});
  return {{bytes.get(), DType::uint8, {size()}, {1}}, bytes};
}

}  // namespace bitlathe
