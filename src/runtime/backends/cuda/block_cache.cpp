#include "runtime/backends/cuda/block_cache.hpp"

#include <algorithm>
#include <bit>

#include "base/support/environment.hpp"
#include "runtime/backends/cuda/capture.hpp"

namespace bitlathe::cuda {

void BlockCache::trim() {
  std::list<Block> surplus;  // freeing waits for the card, so it happens after the lock
  const std::scoped_lock lock(mutex_);
  std::int64_t idle = 0;
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto block = next++;
    if (block->is_taken || (block->capture != 0 && !block->is_orphan)) continue;
    idle += block->size;
    if (block->is_orphan || idle > kept_) surplus.splice(surplus.end(), blocks_, block);
  }
}

Buffer BlockCache::take(std::int64_t size, Stream stream) {
  const Capture now = capture_on(stream).value_or(Capture{});
  const unsigned long long capture = now.number;
  const auto rounded = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(size));
  std::unique_lock lock(mutex_);
  auto block = std::ranges::find_if(
      blocks_, [&](const Block& one) { return !one.is_taken && one.size == rounded && one.capture == capture; });
  if (block != blocks_.end()) {
    device_->follow(stream, block->last_use);
    block->is_taken = true;
  } else {
    lock.unlock();
    if (capture == 0) trim();
    Buffer memory = device_->allocate(rounded);
    lock.lock();
    block = blocks_.insert(blocks_.begin(), {this, std::move(memory), rounded, capture});
    lock.unlock();
    if (capture != 0) {
      const auto orphan = [](void* address) {
        Block& captured = *static_cast<Block*>(address);
        const std::scoped_lock again(captured.cache->mutex_);
        captured.is_orphan = true;
      };
      call_when_destroyed(now.graph, orphan, &*block);
    }
  }
  return {block->memory.get(), [this, block, stream](void* /*address*/) {
            try {
              const Mark end = device_->mark(stream);
              const std::scoped_lock again(mutex_);
              block->last_use = end;
              block->is_taken = false;
            } catch (const std::exception& error) {  // the device has failed, and will say so to the next call
              log(error.what());
            }
          }};
}

}  // namespace bitlathe::cuda
