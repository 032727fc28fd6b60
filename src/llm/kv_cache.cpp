#include "llm/kv_cache.hpp"

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::int64_t largest_growth = 1 << 30;  // in bytes, of a cache that stays where it is

// A chat template may write a prompt's last tokens otherwise once the answer has come.
constexpr std::int64_t unsteady_tokens = 16;

}  // namespace

KvCache::KvCache(Engine& device, Stream stream, CacheSizes sizes, bool keeps_all)
    : device_(&device),
      stream_(stream),
      page_size_(sizes.page_size),
      most_pages_(sizes.most_pages),
      pages_in_state_(sizes.pages_in_state),
      most_idle_(keeps_all ? most_pages_ : 0),
      memory_(device.reserve(most_pages_ * page_size_)),
      is_reserved_(memory_ != nullptr) {}

KvCache::Key KvCache::next_key(const PageList& list, std::span<const Token> tokens) {
  Key key{list.prefix, {}};
  std::ranges::copy(tokens.subspan(list.indexed * page_tokens, page_tokens), key.second.begin());
  return key;
}

std::vector<std::int32_t> KvCache::snapshot_after(std::uint64_t prefix) const {
  std::vector<std::int32_t> numbers;
  for (std::int64_t part = 0; part < pages_in_state_; ++part) {
    const auto found = index_.find(snapshot_key(prefix, part));
    if (found == index_.end()) return {};
    numbers.push_back(found->second);
  }
  return numbers;
}

void KvCache::use(std::int32_t number) {
  if (Page& page = pages_[number]; page.users++ == 0) idle_.erase(page.idle_place);
}

// A snapshot is left near the prompt's end, for the next turn, and where the prompt diverges from an earlier one, for
// others that start alike.
std::int64_t KvCache::reuse(PageList& list, std::span<const Token> tokens, bool has_long_rope) {
  PageList matched{.prefix = has_long_rope ? 1U : 0U};
  for (list.prefix = matched.prefix; matched.indexed < std::ssize(tokens) / page_tokens;) {
    const auto found = index_.find(next_key(matched, tokens));
    if (found == index_.end()) break;
    matched.numbers.push_back(found->second);
    matched.prefix = pages_[found->second].prefix;
    ++matched.indexed;
    if (std::vector snapshot = snapshot_after(matched.prefix); std::ssize(snapshot) == pages_in_state_)
      std::tie(list.indexed, list.prefix, list.snapshot) =
          std::tuple(matched.indexed, matched.prefix, std::move(snapshot));
  }
  list.numbers.assign(matched.numbers.begin(), matched.numbers.begin() + list.indexed);
  for (const std::int32_t number : list.numbers) use(number);
  for (const std::int32_t number : list.snapshot) use(number);
  list.snapshot_length = list.indexed * page_tokens;
  list.snapshot_prefixes = {list.prefix};
  for (const std::int64_t stop : {(std::ssize(tokens) - unsteady_tokens) / page_tokens, matched.indexed}) {
    if (pages_in_state_ > 0 && stop > list.indexed && stop * page_tokens < list.next_stop())
      list.stops.push_back(stop * page_tokens);
  }
  return list.snapshot_length;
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

// The state itself becomes the snapshot, and the sequence goes on in new pages.
void KvCache::advance_state(PageList& list, std::int64_t length) {
  if (length > list.snapshot_length) drop(list.snapshot);
  if (length < list.next_stop()) return;
  list.stops.pop_back();
  list.snapshot_prefixes.push_back(list.prefix);
  if (!snapshot_after(list.prefix).empty() || !make_free(pages_in_state_)) return;
  std::tie(list.snapshot, list.snapshot_length) = std::pair(std::exchange(list.state, {}), length);
  take_free(list.state, pages_in_state_);
  for (std::int64_t part = 0; const std::int32_t number : list.snapshot) {
    const auto [entry, is_new] = index_.emplace(snapshot_key(list.prefix, part++), number);
    if (!is_new) pages_[std::exchange(entry->second, number)].entry.reset();  // what is left of an older one
    pages_[number].entry = entry;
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

bool KvCache::make_free(std::int64_t count) {
  const std::int64_t size = std::ssize(pages_);
  if (pages_in_use() + count > most_pages_) return false;
  if (const std::int64_t needed = std::min(size + count - std::ssize(free_), most_pages_); needed > size) {
    const std::int64_t ample = size + (is_reserved_ ? std::min(size, largest_growth / page_size_) : size);
    if (!grow_to(std::clamp(ample, needed, most_pages_)) && !grow_to(needed) && pages_in_use() + count > size)
      return false;
  }
  while (std::ssize(free_) < count) evict_oldest();
  return true;
}

void KvCache::take_free(std::vector<std::int32_t>& numbers, std::int64_t count) {
  for (; std::ssize(numbers) < count; free_.pop_back()) {
    numbers.push_back(free_.back());
    pages_[free_.back()].users = 1;
  }
  most_idle_ = std::max(most_idle_, pages_in_use() + 2 * pages_in_state_);
}

std::int64_t KvCache::pages_missing(const PageList& list, std::int64_t count) const {
  return std::max<std::int64_t>(count - std::ssize(list.numbers), 0) + pages_in_state_ - std::ssize(list.state);
}

bool KvCache::extend(PageList& list, std::int64_t count) {
  if (!make_free(pages_missing(list, count))) return false;
  take_free(list.state, pages_in_state_);
  take_free(list.numbers, count);
  return true;
}

// From the last page, as that is of no use without those before it.
void KvCache::drop(std::vector<std::int32_t>& numbers) {
  for (; !numbers.empty(); numbers.pop_back()) {
    Page& page = pages_[numbers.back()];
    if (--page.users > 0) continue;
    if (page.entry) {
      page.idle_place = idle_.insert(idle_.end(), numbers.back());
    } else {
      free_.push_back(numbers.back());
    }
  }
}

// Its snapshots count as used last, the earliest most of all: without them its other pages serve no one.
void KvCache::release(PageList& list) {
  for (auto* numbers : {&list.state, &list.snapshot, &list.numbers}) drop(*numbers);
  for (; !list.snapshot_prefixes.empty(); list.snapshot_prefixes.pop_back()) {
    for (const std::int32_t number : snapshot_after(list.snapshot_prefixes.back())) {
      if (pages_[number].users == 0) idle_.splice(idle_.end(), idle_, pages_[number].idle_place);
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
