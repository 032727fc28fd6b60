#include "runtime/tiers/backing.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/integers.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/numa.hpp"

namespace bitlathe::tiers {
namespace {

constexpr std::int64_t chunk_size = 1 << 20;
constexpr std::int64_t piece_size = 16 << 20;

std::string last_cause() { return std::generic_category().message(errno); }

}  // namespace

Backing::Backing(Engine& engine, std::int64_t host_limit, std::int64_t disk_limit,
                 std::function<std::string()> disk_folder)
    : engine_(&engine), host_room_(host_limit), disk_limit_(disk_limit), disk_folder_(std::move(disk_folder)) {}

void Backing::read_chunks(const void* bytes, std::int64_t size, const std::function<bool(const std::string&)>& take) {
  std::string chunk;
  for (std::int64_t start = 0; start < size; start += chunk_size) {
    chunk.resize(std::min(chunk_size, size - start));
    engine_->download(chunk.data(), static_cast<const char*>(bytes) + start, std::ssize(chunk),
                      engine_->thread_stream());
    if (!take(chunk)) return;
  }
}

// CUDA pins in steps of 2 MiB, so copies lie one after another in large pieces, and run on from one into the next.
Copy Backing::pinned(const void* bytes, std::int64_t size) {
  Copy copy{Tier::pinned, size};
  for (std::int64_t done = 0; done < size; done += copy.pinned.back().size) {
    if (unused_.size == 0) {
      const MemoryNear near(engine_->sysfs_folder());
      const std::int64_t piece = std::min(piece_size, host_room_ - done);
      unused_ = {engine_->allocate_pinned(piece), piece};
    }
    const Copy::Run& run = copy.pinned.emplace_back(Copy::Run{unused_.start, std::min(unused_.size, size - done)});
    unused_ = {{run.start, static_cast<char*>(run.start.get()) + run.size}, unused_.size - run.size};
    engine_->download(run.start.get(), static_cast<const char*>(bytes) + done, run.size, engine_->thread_stream());
  }
  return copy;
}

// It gives up as soon as what it has seen does not pay.
Copy Backing::compressed(const void* bytes, std::int64_t size) {
  Copy copy{Tier::compressed};
  std::int64_t seen = 0;
  bool pays = true;
  read_chunks(bytes, size, [&](const std::string& chunk) {
    std::string frame(chunk.size(), '\0');
    const std::size_t length = ZSTD_compress(frame.data(), frame.size(), chunk.data(), chunk.size(), 1);
    seen += std::ssize(chunk);
    copy.size += ZSTD_isError(length) != 0 ? size : static_cast<std::int64_t>(length);
    pays = 4 * copy.size <= 3 * seen && copy.size <= host_room_;
    if (pays) copy.frames.emplace_back(frame, 0, length);
    return pays;
  });
  return pays ? std::move(copy) : Copy();
}

Copy Backing::on_disk(const void* bytes, std::int64_t size) {
  const std::string folder = disk_folder_();
  const auto failure = [&] {
    return system_error("cannot keep weights on the disk in '{}': {}; make room, or set a lower disk_limit", folder,
                        last_cause());
  };
  if (!file_) {
    std::string name = folder + "/weights-XXXXXX";
    file_ = Descriptor(mkostemp(name.data(), O_CLOEXEC));
    if (!file_) throw failure();
    unlink(name.c_str());
  }
  std::int64_t end = file_size_;
  read_chunks(bytes, size, [&](const std::string& chunk) {
    if (!write_at(file_.get(), end, chunk)) throw failure();
    end += std::ssize(chunk);
    return true;
  });
  return {.tier = Tier::disk, .size = size, .position = std::exchange(file_size_, end)};
}

Copy Backing::keep(const void* bytes, std::int64_t size, bool is_scarce) {
  Copy copy = is_scarce && host_room_ > 0 ? compressed(bytes, size) : Copy();
  if (copy.tier == Tier::source && size <= host_room_) copy = pinned(bytes, size);
  host_room_ -= copy.size;
  return copy.tier == Tier::source && size <= disk_limit_ - file_size_ ? on_disk(bytes, size) : copy;
}

void Backing::drop(Copy& copy) {
  if (copy.tier == Tier::compressed) host_room_ += copy.size;
  copy = {};
}

void Backing::restore(const Copy& copy, void* to, std::int64_t size, Stream stream) const {
  for (auto* next = static_cast<char*>(to); const auto& [start, count] : copy.pinned)
    engine_->queue_upload(std::exchange(next, next + count), start.get(), count, stream);
  if (copy.tier == Tier::pinned) return;
  engine_->synchronize(stream);
  cpu::parallel_for(ceil_div(size, chunk_size), [&](std::int64_t chunk) {
    const std::int64_t start = chunk * chunk_size;
    const std::int64_t count = std::min(chunk_size, size - start);
    char* place = static_cast<char*>(to) + start;
    std::string staged(engine_->is_host() ? 0 : count, '\0');
    char* bytes = engine_->is_host() ? place : staged.data();
    if (copy.tier == Tier::compressed) {
      const std::string& frame = copy.frames[chunk];
      if (std::cmp_not_equal(ZSTD_decompress(bytes, count, frame.data(), frame.size()), count))
        throw system_error("a weight could not be decompressed");
    } else if (!read_at(file_.get(), copy.position + start, std::as_writable_bytes(std::span(bytes, count)))) {
      throw system_error("cannot read a weight back from the disk: {}", last_cause());
    }
    if (!engine_->is_host()) engine_->upload(place, bytes, count, engine_->thread_stream());
  });
}

}  // namespace bitlathe::tiers
