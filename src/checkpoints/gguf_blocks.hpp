// What the readers of ggml's blocks share.
#pragma once

#include <cmath>

#include "base/support/error.hpp"
#include "base/types/small_floats.hpp"
#include "checkpoints/gguf.hpp"

namespace bitlathe::checkpoints {

// Where a block's part of a slab starts.
struct BlockType::Parts {
  Code* __restrict codes;
  std::byte* scales;
  std::byte* offsets;
  Code* __restrict sub_codes;
  const PointGrid* grid;
};

using Bytes = const std::uint8_t* __restrict;
using Parts = BlockType::Parts;

inline constexpr DType half = DType::float16;

// The K-quants subtract their offsets.
inline void keep_half(Bytes bytes, std::byte* entry, bool is_negated = false) {
  const float value = from_float16(bytes[0] | bytes[1] << 8);
  if (!std::isfinite(value)) throw value_error("a block's scale is {} but must be finite", value);
  entry[0] = std::byte{bytes[0]};
  entry[1] = std::byte{bytes[1]} ^ (is_negated ? std::byte{0x80} : std::byte{0});
}

Parts parts_in(Slab& slab, const Scheme& scheme, const BlockType& type, std::int64_t block);

std::span<const BlockType> grid_types();  // IQ1, IQ2 and IQ3

}  // namespace bitlathe::checkpoints
