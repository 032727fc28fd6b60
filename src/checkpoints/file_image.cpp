#include "checkpoints/file_image.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/support/integers.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::checkpoints {

FileImage::FileImage(const std::filesystem::path& path, ReadAt remote) : file(path), remote_(std::move(remote)) {
  void* start =
      mmap(nullptr, file.size() + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw file_error("find addresses for", path, errno);
  bytes_ = {static_cast<std::byte*>(start), static_cast<std::size_t>(file.size())};
  madvise(start, bytes_.size(), MADV_NOHUGEPAGE);  // which would outlast a small tensor
}

FileImage::~FileImage() { munmap(bytes_.data(), bytes_.size() + 1); }

// Faults on small pages would take longer than the copy, so a large part gets huge ones while it is read.
std::shared_ptr<void> FileImage::load(std::span<const std::byte> part) {
  constexpr std::int64_t huge_page = 2 << 20;
  const std::int64_t position = part.data() - bytes_.data();
  const std::int64_t begin = position / getpagesize() * getpagesize();
  const std::int64_t end = round_up(position + std::ssize(part), getpagesize());
  count_holders(begin, end, 1);
  std::shared_ptr<void> holder(nullptr,
                               [self = shared_from_this(), begin, end](void*) { self->count_holders(begin, end, -1); });
  const bool is_large = end - begin >= 2 * huge_page;
  if (is_large) madvise(&bytes_[begin], end - begin, MADV_HUGEPAGE);
  read(part, bytes_.data() + position);
  if (is_large) madvise(&bytes_[begin], end - begin, MADV_NOHUGEPAGE);
  return holder;
}

void FileImage::read(std::span<const std::byte> part, std::byte* to) const {
  constexpr std::int64_t run = 4 << 20;
  const std::int64_t position = part.data() - bytes_.data();
  if (remote_) return remote_(position, {to, part.size()});
  cpu::parallel_for(ceil_div(std::ssize(part), run), [&](std::int64_t i) {
    file.read(position + i * run, std::span(to + i * run, std::min(run, std::ssize(part) - i * run)));
  });
}

void FileImage::count_holders(std::int64_t begin, std::int64_t end, int change) {
  const std::scoped_lock lock(mutex_);
  const auto cut_at = [&](std::int64_t position) {
    return holders_.try_emplace(position, std::prev(holders_.upper_bound(position))->second).first;
  };
  const auto last = cut_at(end);
  for (auto pages = cut_at(begin); pages != last; ++pages) {
    pages->second += change;
    if (pages->second == 0) madvise(&bytes_[pages->first], std::next(pages)->first - pages->first, MADV_DONTNEED);
  }
}

}  // namespace bitlathe::checkpoints
