// Paged attention, for a step that has a row for each new token of several sequences. kernels/attention has its
// kernels.
#pragma once

#include <optional>

#include "runtime/launch.hpp"

namespace bitlathe {

inline constexpr std::int64_t page_tokens = 128;
inline constexpr std::int64_t widest_head = 512;
inline constexpr std::int64_t most_attention_splits = 32;
inline constexpr std::int64_t no_window = 1 << 30;

// A line of `Attention::rows`.
struct TokenRow {
  std::int32_t token = 0;
  std::int32_t position = -1;    // in its sequence; -1 for a row that only fills up a step on a GPU
  std::int32_t first_page = 0;   // where its sequence's list starts in `pages`
  std::int32_t frequencies = 0;  // a line of `Rope::frequencies`
};

// A line of `Attention::tiles`: some neighbouring rows of one sequence.
struct QueryTile {
  std::int32_t first_row = 0;
  std::int32_t count = 0;
};

// What happens to each query and key: an RMS norm, if it has weights, and then the rotation.
struct Rope {
  ArrayView frequencies;  // float32 [1 or 2, pairs]. Column i turns with column i + pairs, and any after those stay.
  double amplitude = 1;
  std::optional<ArrayView> norm_weights = {};  // float32 [2 or 3, width]: for queries, keys and perhaps values
  double epsilon = 0;
};

struct Attention {
  // [rows, query heads + 2 * key heads, width]: queries, keys, values. The queries may be overwritten. A layer that
  // reads an earlier one's cache has only them.
  ArrayView heads;
  ArrayView out;   // [rows, query heads, width]
  ArrayView keys;  // the cache: [pages, key heads, page_tokens, width], in an order of the device's own within a head
  ArrayView values;
  std::optional<ArrayView> scales;  // of an int8 cache: float32 [pages, key heads, 2, page_tokens]

  // All int32, and written by no kernel of the step.
  ArrayView rows;
  ArrayView pages;
  ArrayView tiles;  // on a CPU for all rows; on a GPU for those after the first `singles`

  std::int64_t tile_rows = 1;  // at most
  std::int64_t singles = 0;    // rows that are each their sequence's only one
  std::int64_t splits = 1;     // among how many blocks each of those has its keys split: a power of two
  Rope rope;
  std::int64_t window = no_window;  // a query sees so many keys, its own among them
  double scale = 1;
  std::optional<ArrayView> sinks = {};  // float32 [query heads, 1]: the score of one more key, whose value is 0
};

// The most rows that a block takes at once.
std::int64_t query_tile_rows(const Target& target, std::int64_t width, DType dtype);

// For single rows that see `longest` keys at most and `total` together, in each of so many heads.
std::int64_t attention_splits(const Device::Facts& device, std::int64_t key_heads, std::int64_t longest,
                              std::int64_t total);

LaunchList attention_launches(const Device::Facts& device, const Attention& call);

}  // namespace bitlathe
