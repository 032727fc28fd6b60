#include "llm/kv_cache.hpp"

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::int64_t largest_growth = 1 << 30;  // in bytes, of a cache that stays where it is

// A page is [layers, keys and values, key heads, tokens, width].
ArrayView half_of_layer(const CacheLayout& layout, const Decoder& model, std::size_t number) {
  const Config& config = model.config;
  const std::int64_t in_head = page_tokens * config.head_width;
  const std::int64_t size = config.key_heads * in_head * size_of(model.cache);
  return {static_cast<std::byte*>(layout.address) + number * size,
          model.cache,
          {layout.pages, config.key_heads, page_tokens, config.head_width},
          {page_size(model) / size_of(model.cache), in_head, config.head_width, 1},
          model.facts->memory};
}

}  // namespace

ArrayView CacheLayout::keys(const Decoder& model, std::size_t layer) const {
  return half_of_layer(*this, model, 2 * layer);
}

ArrayView CacheLayout::values(const Decoder& model, std::size_t layer) const {
  return half_of_layer(*this, model, 2 * layer + 1);
}

std::int64_t page_size(const Decoder& model) {
  const Config& config = model.config;
  return 2 * std::ssize(config.layers) * config.key_heads * page_tokens * config.head_width * size_of(model.cache);
}

KvCache::KvCache(Engine& device, Stream stream, std::int64_t page_size, std::int64_t most_pages)
    : device_(&device),
      stream_(stream),
      page_size_(page_size),
      most_pages_(most_pages),
      memory_(device.reserve(most_pages * page_size)),
      is_reserved_(memory_ != nullptr) {}

bool KvCache::extend(std::vector<std::int32_t>& pages, std::int64_t count) {
  const std::int64_t needed = pages_in_use() + count - std::ssize(pages);
  if (needed > pages_) {
    const std::int64_t ample = pages_ + (is_reserved_ ? std::min(pages_, largest_growth / page_size_) : pages_);
    if (needed > most_pages_ || (!grow_to(std::clamp(ample, needed, most_pages_)) && !grow_to(needed))) return false;
  }
  for (; std::ssize(pages) < count; free_.pop_back()) pages.push_back(free_.back());
  return true;
}

void KvCache::release(std::vector<std::int32_t>& pages) {
  free_.insert(free_.end(), pages.rbegin(), pages.rend());
  pages.clear();
}

// Another process may have taken the memory.
bool KvCache::grow_to(std::int64_t pages) try {
  if (is_reserved_) {
    device_->commit(memory_, pages * page_size_);
  } else {
    const Buffer larger = device_->allocate(pages * page_size_);
    if (pages_ > 0) device_->queue_copy(larger.get(), memory_.get(), pages_ * page_size_, stream_);
    device_->synchronize(stream_);
    memory_ = larger;
  }
  // Pages that have been used are taken first, as a host gives memory to the others only once they are written.
  free_.insert(free_.begin(), pages - pages_, 0);
  for (std::int64_t i = 0; i < pages - pages_; ++i) free_[i] = static_cast<std::int32_t>(pages - 1 - i);
  pages_ = pages;
  return true;
} catch (const Error& error) {
  log(text("the cache stays at {} pages: {}", pages_, error.what()));
  return false;
}

}  // namespace bitlathe::llm
