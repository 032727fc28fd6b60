#include "support/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe {

Stamp stamp_of(int descriptor) {
  struct stat facts{};
  fstat(descriptor, &facts);
  return {facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec};
}

MappedFile::MappedFile(std::filesystem::path given) : path(std::move(given)) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw file_error("read", path, errno);
  struct stat facts{};
  const bool is_regular = fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode);
  const std::size_t size = is_regular ? facts.st_size : 0;
  void* address = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int cause = errno;
  stamp = stamp_of(descriptor);
  close(descriptor);
  if (!is_regular) throw value_error("'{}' is not a regular file", path.string());
  if (address == MAP_FAILED) throw file_error("map", path, cause);
  if (size > 0) owner = {address, [size](void* mapped) { munmap(mapped, size); }};
  bytes = {static_cast<const std::byte*>(address), size};
}

void release_pages(std::span<const std::byte> part) {
  if (part.empty()) return;
  const std::size_t before = reinterpret_cast<std::uintptr_t>(part.data()) % getpagesize();
  madvise(const_cast<std::byte*>(part.data() - before), before + part.size(), MADV_DONTNEED);
}

}  // namespace bitlathe
