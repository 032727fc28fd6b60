#include "runtime/backends/opencl/queue.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/support/error.hpp"

namespace bitlathe::opencl {

Queue::Queue(cl_device_id device)
    : context_(loader().create_context.make(loader().release_context, nullptr, 1, &device, nullptr, nullptr)),
      queue_(loader().create_queue.make(loader().release_queue, context(), device, 0)) {}

std::unique_lock<std::mutex> Queue::locked() const {
  if (!process_.is_current()) throw fork_error("OpenCL");
  return std::unique_lock(mutex_);
}

// A buffer that queued work still uses is kept by the driver.
Buffer Queue::allocate(std::int64_t size) {
  size = std::max<std::int64_t>(size, 1);
  auto buffer = loader().create_buffer.make(loader().release_buffer, context(), CL_MEM_READ_WRITE, size, nullptr);
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw system_error("there are no addresses left for {} bytes", size);
  const std::unique_lock lock = locked();
  ranges_[reinterpret_cast<std::uintptr_t>(start)] = {std::move(buffer), size};
  return {start, [this, size](void* address) {
            if (!process_.is_current()) return;
            const std::scoped_lock again(mutex_);
            ranges_.erase(reinterpret_cast<std::uintptr_t>(address));
            munmap(address, size);
          }};
}

Buffer Queue::borrow(std::int64_t size) {
  constexpr std::int64_t largest_kept = 16 << 20;
  if (size > largest_kept) return allocate(size);
  size = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(size));
  std::unique_lock lock = locked();
  const auto found = idle_.extract(size);
  lock.unlock();
  const Buffer buffer = found ? found.mapped() : allocate(size);
  return {buffer.get(), [this, size, buffer](void*) {
            if (!process_.is_current()) return;
            const std::scoped_lock again(mutex_);
            idle_.emplace(size, buffer);
          }};
}

std::optional<Queue::Place> Queue::find(const void* address) const {
  const std::unique_lock lock = locked();
  const auto next = ranges_.upper_bound(reinterpret_cast<std::uintptr_t>(address));
  if (next == ranges_.begin()) return std::nullopt;
  const auto& [start, range] = *std::prev(next);
  const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(address) - start);
  return offset < range.size ? std::optional(Place{range.buffer.get(), offset}) : std::nullopt;
}

// Once the queue has been waited for, those that were taken before can go.
Queue::Parcels Queue::take_parcels() {
  const std::unique_lock lock = locked();
  return std::exchange(parcels_, {});
}

void Queue::finish() {
  const Parcels sent = take_parcels();
  loader().finish(handle());
}

// Waiting for a write costs as much as a small kernel, so a small one is made from a copy.
void Queue::send(Place target, const void* from, std::int64_t size) {
  constexpr std::int64_t largest_parcel = 256 << 10;
  constexpr std::size_t most_parcels = 64;
  if (const std::unique_lock lock = locked(); size <= largest_parcel && parcels_.size() < most_parcels) {
    const auto* bytes = static_cast<const std::byte*>(from);
    const void* parcel = parcels_.emplace_back(bytes, bytes + size).data();
    return loader().write(handle(), target.buffer, CL_FALSE, target.offset, size, parcel, 0, nullptr, nullptr);
  }
  loader().write(handle(), target.buffer, CL_TRUE, target.offset, size, from, 0, nullptr, nullptr);
  finish();
}

void Queue::copy(void* to, const void* from, std::int64_t size) {
  if (size == 0) return;
  const auto [target, source] = std::pair(find(to), find(from));
  if (target && source) {
    loader().copy(handle(), source->buffer, target->buffer, source->offset, target->offset, size, 0, nullptr, nullptr);
  } else if (target) {
    send(*target, from, size);
  } else if (source) {
    const Parcels sent = take_parcels();
    loader().read(handle(), source->buffer, CL_TRUE, source->offset, size, to, 0, nullptr, nullptr);
  } else {
    std::memcpy(to, from, size);
  }
}

}  // namespace bitlathe::opencl
