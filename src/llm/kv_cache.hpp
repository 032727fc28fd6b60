// The keys and values of all sequences, in pages. A page has some tokens of one sequence, for every layer.
// Sequences that start alike share their full pages, and those outlive them for a while.
//
// Recurrent layers keep a state instead, which lies in pages too. It cannot be cut back to an earlier token, so a
// prefix serves only as far as there is a snapshot of the state at its end.
#pragma once

#include <array>
#include <list>
#include <map>
#include <vector>

#include "llm/cache_layout.hpp"

namespace bitlathe::llm {

// A sequence's.
struct PageList {
  std::vector<std::int32_t> numbers = {};
  std::int64_t indexed = 0;  // so many of the first have been offered for reuse
  std::uint64_t prefix = 0;  // stands for all the tokens in those

  std::vector<std::int32_t> state = {};
  std::vector<std::int32_t> snapshot = {};            // if there is one, the next step reads the state from it
  std::int64_t snapshot_length = 0;                   // in tokens
  std::vector<std::int64_t> stops = {};               // the lengths at which it is to leave one, from the last
  std::vector<std::uint64_t> snapshot_prefixes = {};  // of those that it has read or left

  [[nodiscard]] std::int64_t next_stop() const { return stops.empty() ? INT64_MAX : stops.back(); }
};

struct CacheSizes {
  std::int64_t page_size;  // in bytes
  std::int64_t most_pages;
  std::int64_t pages_in_state = 0;
};

// It takes memory only as pages are asked for, and keeps it. Where the device can reserve addresses, it never moves.
class KvCache {
 public:
  // Idle pages have a prefix but no sequence. It keeps as many as were ever in use at once, or with `keeps_all` any
  // number.
  KvCache(Engine& device, Stream stream, CacheSizes sizes, bool keeps_all = false);

  // Fills an empty list with the pages that hold a start of the tokens, and gives its length. They must not be written.
  std::int64_t reuse(PageList& list, std::span<const Token> tokens, bool has_long_rope);

  // Offers the list's full pages for reuse. Steps that are already queued fill them with the tokens.
  void index(PageList& list, std::span<const Token> tokens);
  void forget_prefixes();

  // Between steps, for an indexed list whose state will have seen so many tokens. It leaves a snapshot if this is one
  // of its stops, and there is room.
  void advance_state(PageList& list, std::int64_t length);

  // Lengthens the list to `count` pages, and gives it a state. If there are too few, it returns false and leaves the
  // list as it is.
  [[nodiscard]] bool extend(PageList& list, std::int64_t count);
  [[nodiscard]] std::int64_t pages_missing(const PageList& list, std::int64_t count) const;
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
  static Key snapshot_key(std::uint64_t prefix, std::int64_t part) { return {prefix, {-1, static_cast<Token>(part)}}; }
  [[nodiscard]] std::vector<std::int32_t> snapshot_after(std::uint64_t prefix) const;  // empty unless it is whole
  void use(std::int32_t number);
  void drop(std::vector<std::int32_t>& numbers);
  bool make_free(std::int64_t count);
  void take_free(std::vector<std::int32_t>& numbers, std::int64_t count);
  void evict_oldest();
  bool grow_to(std::int64_t count);

  Engine* device_;
  Stream stream_;
  std::int64_t page_size_;
  std::int64_t most_pages_;
  std::int64_t pages_in_state_;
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
