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

KvCache::KvCache(Engine& device, Stream stream, std::int64_t page_size, std::int64_t most_pages, bool keeps_all)
    : device_(&device),
      stream_(stream),
      page_size_(page_size),
      most_pages_(most_pages),
      most_idle_(keeps_all ? most_pages : 0),
      memory_(device.reserve(most_pages * page_size)),
      is_reserved_(memory_ != nullptr) {}

KvCache::Key KvCache::next_key(const PageList& list, std::span<const Token> tokens) {
  Key key{list.prefix, {}};
  std::ranges::copy(tokens.subspan(list.indexed * page_tokens, page_tokens), key.second.begin());
  return key;
}

std::int64_t KvCache::reuse(PageList& list, std::span<const Token> tokens, bool has_long_rope) {
  for (list.prefix = has_long_rope ? 1 : 0; list.indexed < std::ssize(tokens) / page_tokens; ++list.indexed) {
    const auto found = index_.find(next_key(list, tokens));
    if (found == index_.end()) break;
    Page& page = pages_[found->second];
    if (page.users++ == 0) idle_.erase(page.idle_place);
    list.numbers.push_back(found->second);
    list.prefix = page.prefix;
  }
  return list.indexed * page_tokens;
}

// If two sequences have computed the same page, the first one's serves.
void KvCache::index(PageList& list, std::span<const Token> tokens) {
  for (; list.indexed < std::ssize(tokens) / page_tokens; ++list.indexed) {
    const auto [entry, is_new] = index_.emplace(next_key(list, tokens), list.numbers[list.indexed]);
    Page& page = pages_[entry->second];
    if (is_new) std::tie(page.entry, page.prefix) = std::pair(entry, next_prefix_++);
    list.prefix = page.prefix;
  }
}

void KvCache::forget_prefixes() {
  while (!idle_.empty()) evict_oldest();
  for (Page& page : pages_) page.entry.reset();
  index_.clear();
}

void KvCache::evict_oldest() {
  if (const auto entry = std::exchange(pages_[idle_.front()].entry, std::nullopt)) index_.erase(*entry);
  free_.push_back(idle_.front());
  idle_.pop_front();
}

bool KvCache::extend(PageList& list, std::int64_t count) {
  const std::int64_t wanted = count - std::ssize(list.numbers);
  const std::int64_t size = std::ssize(pages_);
  if (pages_in_use() + wanted > most_pages_) return false;
  if (const std::int64_t needed = std::min(size + wanted - std::ssize(free_), most_pages_); needed > size) {
    const std::int64_t ample = size + (is_reserved_ ? std::min(size, largest_growth / page_size_) : size);
    if (!grow_to(std::clamp(ample, needed, most_pages_)) && !grow_to(needed) && pages_in_use() + wanted > size)
      return false;
  }
  while (std::ssize(free_) < wanted) evict_oldest();
  for (; std::ssize(list.numbers) < count; free_.pop_back()) {
    list.numbers.push_back(free_.back());
    pages_[free_.back()].users = 1;
  }
  most_idle_ = std::max(most_idle_, pages_in_use());
  return true;
}

// From the last page, as that is of no use without those before it.
void KvCache::release(PageList& list) {
  for (; !list.numbers.empty(); list.numbers.pop_back()) {
    Page& page = pages_[list.numbers.back()];
    if (--page.users > 0) continue;
    if (page.entry) {
      page.idle_place = idle_.insert(idle_.end(), list.numbers.back());
    } else {
      free_.push_back(list.numbers.back());
    }
  }
  list = {};
  while (std::ssize(idle_) > most_idle_) evict_oldest();
}

// Another process may have taken the memory.
bool KvCache::grow_to(std::int64_t count) try {
  const std::int64_t size = std::ssize(pages_);
  if (is_reserved_) {
    device_->commit(memory_, count * page_size_);
  } else {
    const Buffer larger = device_->allocate(count * page_size_);
    if (size > 0) device_->queue_copy(larger.get(), memory_.get(), size * page_size_, stream_);
    device_->synchronize(stream_);
    memory_ = larger;
  }
  // Pages that have been used are taken first, as a host gives memory to the others only once they are written.
  free_.insert(free_.begin(), count - size, 0);
  for (std::int64_t i = 0; i < count - size; ++i) free_[i] = static_cast<std::int32_t>(count - 1 - i);
  pages_.resize(count);
  return true;
} catch (const Error& error) {
  log(text("the cache stays at {} pages: {}", pages_.size(), error.what()));
  return false;
}

}  // namespace bitlathe::llm
