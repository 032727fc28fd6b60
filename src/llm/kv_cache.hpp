// The keys and values of all sequences, in pages. A page has some tokens of one sequence, for every layer.
#pragma once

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

// It takes memory only as pages are asked for, and keeps it. Where the device can reserve addresses, it never moves.
class KvCache {
 public:
  KvCache(Engine& device, Stream stream, std::int64_t page_size, std::int64_t most_pages);

  // Lengthens a sequence's list to `count` pages. If there are too few, it returns false and changes nothing.
  [[nodiscard]] bool extend(std::vector<std::int32_t>& pages, std::int64_t count);
  void release(std::vector<std::int32_t>& pages);

  [[nodiscard]] CacheLayout layout() const { return {memory_.get(), is_reserved_ ? most_pages_ : pages_}; }
  [[nodiscard]] std::int64_t most_pages() const { return most_pages_; }
  [[nodiscard]] std::int64_t pages_in_use() const { return pages_ - std::ssize(free_); }

 private:
  bool grow_to(std::int64_t pages);

  Engine* device_;
  Stream stream_;
  std::int64_t page_size_;
  std::int64_t most_pages_;
  Buffer memory_;
  bool is_reserved_;
  std::int64_t pages_ = 0;  // that have memory
  std::vector<std::int32_t> free_;
};

}  // namespace bitlathe::llm
