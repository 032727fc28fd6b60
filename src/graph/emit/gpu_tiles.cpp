#include "graph/emit/gpu_tiles.hpp"

#include <algorithm>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "graph/emit/kernels.hpp"
#include "runtime/formula.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t least_side = 16;
constexpr std::int64_t wgmma_rows = 64;
constexpr std::int64_t row_bytes = 128;  // of a stage's tiles
constexpr std::int64_t most_turns = 12;  // that take less time than a cluster's start and exchange
constexpr std::int64_t most_stages = 12;

// Bytes of a ring. With two on a multiprocessor, one block's ending or start hides behind the other's work.
constexpr std::int64_t room_for_two = 110 << 10;
constexpr std::int64_t room_for_three = 72 << 10;

constexpr std::int64_t room_for_reductions = 8 << 10;  // in which a chain's warps pass on statistics

std::int64_t box_size(const ProductTile& tile) {
  static const Formula formula({"graph.gpu_accumulator", "box_size"});
  return formula({tile.block_m, tile.block_n});
}

std::int64_t largest_side(DType dtype, const Target& target) {
  return size_of(dtype) <= 2 && target.has("sm_80") ? 128 : 64;
}

// A constant's extent is the same in each plan.
std::int64_t planned(const FusedProduct& product, const Expr& axis) {
  return product.parts.b->is_constant ? extent_of(axis).most() : whole_side(axis);
}

// Blocks for each multiprocessor, with the sizes rounded up as they would be if they varied.
double load_of(const FusedProduct& product, const GpuTiling& tiling, const Device::Facts& facts) {
  const std::int64_t tiles = rounded(extent_of(product.batch)) *
                             ceil_div(rounded(extent_of(product.row)), tiling.tile.block_m) *
                             ceil_div(planned(product, product.column), tiling.tile.block_n);
  return static_cast<double>(tiles * tiling.cluster) / facts.processors;
}

void give_room(GpuTiling& tiling, std::int64_t k, std::int64_t size, std::int64_t room, const Target& target) {
  const auto [block_m, block_n, block_k] = tiling.tile;
  const std::int64_t stage = (block_m + block_n) * block_k * size;
  tiling.stages = std::clamp<std::int64_t>(std::min(room, target.shared_limit) / stage, 2, most_stages);
  tiling.threads = block_m * block_n > 128 * wgmma_rows ? 256 : 128;
  const std::int64_t ring = std::min(tiling.stages, ceil_div(k, block_k * tiling.cluster)) * stage;
  tiling.resident = std::clamp(static_cast<int>(target.shared_limit / std::max(ring, box_size(tiling.tile))), 1,
                               512 / tiling.threads);
}

}  // namespace

std::int64_t most_blocks(const FusedProduct& product, const GpuTiling& tiling) {
  return extent_of(product.batch).most() * ceil_div(extent_of(product.row).most(), tiling.tile.block_m) *
         ceil_div(extent_of(product.column).most(), tiling.tile.block_n) * tiling.cluster;
}

std::int64_t whole_side(const Expr& axis) { return std::max(rounded(extent_of(axis)), least_side); }

// By times on an H100. A block is held up by the rate at which one multiprocessor reads the L2 cache, so tiles shrink
// until all have work. A gather is quickest with a row for each thread.
GpuTiling tile_product(const FusedProduct& product, bool left_is_copied, const Device::Facts& facts) {
  const std::int64_t size = size_of(product.dtype);
  const std::int64_t side = largest_side(product.dtype, facts.target);
  GpuTiling tiling{{std::min(whole_side(product.row), side), std::min(whole_side(product.column), side),
                    std::clamp(whole_side(product.k), 32 / size, row_bytes / size)}};
  ProductTile& tile = tiling.tile;
  const std::int64_t k = planned(product, product.k);
  const std::int64_t turns = ceil_div(k, tile.block_k);
  const auto load = [&] { return load_of(product, tiling, facts); };
  const std::int64_t most_split = size == 2 ? most_split_on(facts.target) : 1;

  const bool is_shallow = (turns <= 2 || (turns <= 8 && load() <= 1.5)) && tile.block_n > 64;
  if (left_is_copied && (load() <= 1 || is_shallow)) tile.block_m = std::min(tile.block_m, wgmma_rows);
  if (load() <= 1) tile.block_n = std::min<std::int64_t>(tile.block_n, 64);
  while (load() <= 1 && tiling.cluster < most_split && turns > most_turns * tiling.cluster) tiling.cluster *= 2;
  if (load() <= 0.75) tile.block_n = std::min<std::int64_t>(tile.block_n, 32);
  if (left_is_copied && tile.block_n <= 32 && load() <= 1.5 && turns >= 4 && tiling.cluster == 1) tile.block_k *= 2;

  const bool is_crowded = load() > 2 && tile.block_m + tile.block_n <= 192;
  give_room(tiling, k, size, is_crowded ? room_for_three : room_for_two, facts.target);
  return tiling;
}

// One block's softmax leaves the tensor cores idle, so a multiprocessor should have two or three.
GpuTiling tile_chain(const FusedProduct& first, const FusedProduct& second, const Device::Facts& facts) {
  const std::int64_t side = largest_side(second.dtype, facts.target);
  GpuTiling tiling{
      {std::min(whole_side(second.row), side / 2), whole_side(second.column), std::min(whole_side(second.k), side)}};
  ProductTile& tile = tiling.tile;
  const auto load = [&] { return static_cast<double>(most_blocks(second, tiling)) / facts.processors; };
  const auto can_split = [&] { return tiling.cluster < most_split_on(facts.target); };
  const auto turns = [&] { return ceil_div(extent_of(second.k).most(), tile.block_k); };
  while (load() < 0.5 && tile.block_m > least_side) tile.block_m /= 2;
  // By times on an H100: unless the GPU is nearly idle, a split pays only if each block keeps two turns.
  while (can_split() && load() <= 1.5 && (load() <= 0.25 ? 2 : 4) * tiling.cluster <= turns()) tiling.cluster *= 2;
  for (; can_split() && load() <= 0.25 && tile.block_k > 2 * least_side; tile.block_k /= 2) tiling.cluster *= 2;
  const auto is_too_large = [&] {
    const std::int64_t operands = (tile.block_m + 2 * tile.block_k) * whole_side(first.k) * size_of(first.dtype) +
                                  (tile.block_m + 2 * tile.block_n) * tile.block_k * size_of(second.dtype);
    return std::max(operands, box_size(tile)) + room_for_reductions > facts.target.shared_limit;
  };
  while (is_too_large() && std::max(tile.block_m, tile.block_k) > least_side)
    (tile.block_k > tile.block_m ? tile.block_k : tile.block_m) /= 2;
  return tiling;
}

}  // namespace bitlathe::graph
