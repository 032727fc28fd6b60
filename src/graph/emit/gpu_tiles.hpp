// How a GPU's blocks share a product.
#pragma once

#include "graph/emit/fused_product.hpp"

namespace bitlathe::graph {

struct GpuTiling {
  ProductTile tile;
  int threads = 128;
  int resident = 1;
  std::int64_t cluster = 1;  // blocks that split K
  std::int64_t stages = 1;
};

GpuTiling tile_product(const FusedProduct& product, bool left_is_copied, const Device::Facts& facts);

// Of the second product, whose step is a tile of scores.
GpuTiling tile_chain(const FusedProduct& first, const FusedProduct& second, const Device::Facts& facts);

std::int64_t most_blocks(const FusedProduct& product, const GpuTiling& tiling);  // over the segment

// The least side of a tile that covers the axis.
std::int64_t whole_side(const Expr& axis);

}  // namespace bitlathe::graph
