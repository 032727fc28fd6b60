#include "formats/origin.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "support/error.hpp"
#include "support/files.hpp"
#include "support/hash.hpp"

namespace bitlathe::formats {

std::string digest_of(const Entry& entry) {
  std::string digest = "of";
  for (const std::span<const std::byte> part : entry.bytes)
    digest = hash(digest.append(hash({reinterpret_cast<const char*>(part.data()), part.size()})));
  return digest;
}

// A file stays open, so one that is deleted or replaced by name still serves.
Origin::Origin(std::vector<MappedFile> files, std::shared_ptr<const Mirror> mirror) : mirror_(std::move(mirror)) {
  for (MappedFile& mapped : files) {
    const File& file = files_.emplace_back(File{std::move(mapped), {}});
    const auto& [path, bytes] = std::tie(file.mapped.path, file.mapped.bytes);
    if (mmap(const_cast<std::byte*>(bytes.data()), bytes.size(), PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == MAP_FAILED)
      throw file_error("map", path, errno);
    madvise(const_cast<std::byte*>(bytes.data()), bytes.size(), MADV_NOHUGEPAGE);  // which would outlast their entry
    if (mirror_) continue;
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) throw file_error("read", path, errno);
    files_.back().descriptor = {new int(descriptor), [](const int* own) { close(*own), delete own; }};
  }
}

void Origin::fill(std::span<const std::byte> part) const {
  const auto file = std::ranges::find_if(files_, [&](const File& one) {
    return std::less_equal()(one.mapped.bytes.data(), part.data()) &&
           std::less()(part.data(), one.mapped.bytes.data() + one.mapped.bytes.size());
  });
  if (part.empty() || file == files_.end()) return;
  const std::span to(const_cast<std::byte*>(part.data()), part.size());
  const std::int64_t start = part.data() - file->mapped.bytes.data();
  if (mirror_) return mirror_->read(file->mapped.path, start, to);
  const int failure = read_at(*file->descriptor, start, to) ? 0 : errno;
  if (stamp_of(*file->descriptor) != file->mapped.stamp)
    throw system_error("'{}' has changed since it was opened; load it again", file->mapped.path.string());
  if (failure != 0) throw file_error("read", file->mapped.path, failure);
}

void Origin::visit(const Entry& entry, const std::function<void()>& use) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<void> blanks(nullptr, [&](void*) { std::ranges::for_each(entry.bytes, release_pages); });
  for (const std::span<const std::byte> part : entry.bytes) fill(part);
  use();
}

void Origin::revisit(std::string_view name, const Entry& entry, const std::string& digest,
                     const std::function<void()>& use) {
  visit(entry, [&] {
    if (digest_of(entry) != digest) {
      throw system_error("'{}' has changed since it was opened, in '{}'; load it again",
                         mirror_ ? mirror_->translated(entry.file) : entry.file, name);
    }
    use();
  });
}

void visit_once(Origin* origin, const Entry& entry, const std::function<void()>& use) {
  if (origin != nullptr) return origin->visit(entry, use);
  use();
  std::ranges::for_each(entry.bytes, release_pages);
}

}  // namespace bitlathe::formats
