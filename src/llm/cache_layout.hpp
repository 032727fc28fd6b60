// What lies in a page of the cache: the keys and values of some tokens, for every layer that has them. Or it has
// records of the gated delta rule, of which a sequence needs a fixed number.
#pragma once

#include "llm/model.hpp"

namespace bitlathe::llm {

// As in Attention.
struct LayerCache {
  ArrayView keys;
  ArrayView values;
  std::optional<ArrayView> scales;
};

// Where the pages lie.
struct CacheLayout {
  void* address = nullptr;
  std::int64_t pages = 1;

  bool operator==(const CacheLayout&) const = default;

  [[nodiscard]] LayerCache of_layer(const Decoder& model, std::size_t layer) const;
  [[nodiscard]] ArrayView records(const Decoder& model) const;  // as in GatedDelta
};

std::int64_t page_size(const Decoder& model);       // in bytes
std::int64_t pages_in_state(const Decoder& model);  // for a sequence's records

}  // namespace bitlathe::llm
