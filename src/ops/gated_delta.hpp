// The gated delta rule, for a step that has a row for each new token of several sequences. In place of keys and values,
// each head of a sequence keeps a record of a fixed size. kernels/attention/gated_delta.py explains it.
#pragma once

#include "runtime/launch.hpp"

namespace bitlathe {

inline constexpr std::int64_t convolution_taps = 4;
inline constexpr std::int64_t widest_delta_head = 128;

struct DeltaHeads {
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_width = 0;
  std::int64_t value_width = 0;
  bool are_tiled = false;  // value head i has key head i % key_heads, as in GGUF. Otherwise neighbours share one.

  [[nodiscard]] std::int64_t outputs() const { return value_heads * value_width; }
  [[nodiscard]] std::int64_t channels() const { return 2 * key_heads * key_width + outputs(); }
  [[nodiscard]] std::int64_t inputs() const { return channels() + outputs() + 2 * value_heads; }
  [[nodiscard]] std::int64_t record_length() const {
    return key_width * value_width + (convolution_taps - 1) * (2 * key_width + value_width);
  }
};

// All arrays but `inputs` and the last three are float32.
struct GatedDelta {
  DeltaHeads heads;
  ArrayView inputs;     // [rows, inputs]: the channels, the output's gates, and each value head's beta and step
  ArrayView convolved;  // [rows, channels], for scratch
  ArrayView out;        // [rows, outputs]
  ArrayView taps;       // [taps, channels]
  ArrayView decays;     // [2, value heads]: each one's rate, and the bias of its step

  ArrayView records;          // [pages, records in a page, record length]
  std::int64_t first_record;  // of this layer, among a sequence's
  std::int64_t pages_in_state;

  ArrayView rows;  // these two as in Attention
  ArrayView pages;
  ArrayView chunks;  // a QueryTile for each sequence, with all its rows
};

void add_gated_delta(LaunchList& list, const Target& target, const GatedDelta& call);

}  // namespace bitlathe
