// The keys and values of all sequences, in pages. A page has some tokens of one sequence, for every layer.
// Sequences that start alike share their full pages, and those outlive them for a while.
#pragma once

#include <array>
#include <list>
#include <map>
#include <vector>

#include "llm/model.hpp"

namespace bitlathe::llm {

// Where the pages lie.
struct CacheLayout {
  void* address = nullptr;
  std::int64_t pages = 1;

  bool operator==(const CacheLayout&) const = default;

  [[nodiscard]] ArrayView keys(const Decoder& model, std::size_t layer) const;
  [[nodiscard]] ArrayView values(const Decoder& model, std::size_t layer) const;
};

std::int64_t page_size(const Decoder& model);  // in bytes

// A sequence's.
struct PageList {
  std::vector<std::int32_t> numbers;
  std::int64_t indexed = 0;  // so many of the first have been offered for reuse
  std::uint64_t prefix = 0;  // stands for all the tokens in those
};

// It takes memory only as pages are asked for, and keeps it. Where the device can reserve addresses, it never moves.
class KvCache {
 public:
  // Idle pages have a prefix but no sequence. It keeps as many as were ever in use at once, or with `keeps_all` any
  // number.
  KvCache(Engine& device, Stream stream, std::int64_t page_size, std::int64_t most_pages, bool keeps_all = false);

  // Fills an empty list with the pages that hold a start of the tokens, and gives its length. They must not be written.
  std::int64_t reuse(PageList& list, std::span<const Token> tokens, bool has_long_rope);

  // Offers the list's full pages for reuse. Steps that are already queued fill them with the tokens.
  void index(PageList& list, std::span<const Token> tokens);
  void forget_prefixes();

  // Lengthens the list to `count` pages. If there are too few, it returns false and leaves the list as it is.
  [[nodiscard]] bool extend(PageList& list, std::int64_t count);
  void release(PageList& list);

  [[nodiscard]] CacheLayout layout() const { return {memory_.get(), is_reserved_ ? most_pages_ : std::ssize(pages_)}; }
  [[nodiscard]] std::int64_t most_pages() const { return most_pages_; }
  [[nodiscard]] std::int64_t pages_in_use() const { return std::ssize(pages_) - std::ssize(free_) - std::ssize(idle_); }

 private:
  using Key = std::pair<std::uint64_t, std::array<Token, page_tokens>>;  // the prefix before a page, and its tokens
  using Index = std::map<Key, std::int32_t>;

  struct Page {
    std::int64_t users = 0;
    std::optional<Index::iterator> entry;
    std::uint64_t prefix = 0;  // that ends with it
    std::list<std::int32_t>::iterator idle_place;
  };

  static Key next_key(const PageList& list, std::span<const Token> tokens);
  void evict_oldest();
  bool grow_to(std::int64_t count);

  Engine* device_;
  Stream stream_;
  std::int64_t page_size_;
  std::int64_t most_pages_;
  std::int64_t most_idle_;
  Buffer memory_;
  bool is_reserved_;
  std::vector<Page> pages_;  // that have memory
  std::vector<std::int32_t> free_;
  std::list<std::int32_t> idle_;  // from the least recently used
  Index index_;
  std::uint64_t next_prefix_ = 2;  // 0 and 1 are the empty one, under each of LongRoPE's rotations
};

}  // namespace bitlathe::llm
