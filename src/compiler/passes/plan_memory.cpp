#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "compiler/passes/passes.hpp"

namespace bitlathe::passes {
namespace {

constexpr std::int64_t shared_alignment = 128;  // one line of banks, which swizzles count on

bool allocates(const ir::Kernel& kernel, const ir::Op& op, ir::Space space) {
  return op.code == ir::OpCode::allocate && op.result && kernel.type(*op.result).space == space;
}

void take_shared(const ir::Kernel& kernel, ir::Region& region, std::vector<ir::Op>& taken) {
  std::vector<ir::Op> rest;
  for (ir::Op& op : region.ops) {
    for (ir::Region& inner : op.regions) take_shared(kernel, inner, taken);
    (allocates(kernel, op, ir::Space::shared) ? taken : rest).push_back(std::move(op));
  }
  region.ops = std::move(rest);
}

std::int64_t bytes_of(const ir::Kernel& kernel, const ir::Op& allocation) {
  return allocation.result ? allocation.number * kernel.type(*allocation.result).size() : 0;
}

std::string listed(const ir::Kernel& kernel, std::vector<ir::Op> tiles) {
  constexpr std::size_t most = 12;
  std::ranges::stable_sort(tiles, std::greater(), [&](const ir::Op& tile) { return bytes_of(kernel, tile); });
  tiles.resize(std::min(tiles.size(), most));
  return join(tiles, ", ", [&](const ir::Op& tile) {
    const std::string name = tile.result ? kernel.info(*tile.result).name : "";
    return text("{} {}", name.empty() ? "(the compiler's)" : name, bytes_of(kernel, tile));
  });
}

}  // namespace

std::int64_t footprint(const ir::Kernel& kernel, const ir::Op& allocation) {
  return round_up(bytes_of(kernel, allocation), shared_alignment);
}

void plan_memory(ir::Kernel& kernel, const Target& target) {
  std::vector<ir::Op> tiles;
  take_shared(kernel, kernel.body, tiles);
  // Those made of whole periods come first, and so stay aligned.
  std::stable_partition(tiles.begin(), tiles.end(),
                        [&](const ir::Op& tile) { return footprint(kernel, tile) % swizzle_period == 0; });
  for (const ir::Op& tile : tiles) {
    kernel.shared_size += footprint(kernel, tile);
    if (kernel.shared_size <= target.shared_limit) continue;
    throw compile_error(
        tile.where,
        text("this brings shared memory to {} bytes, but a block on {} has {}. With their stages, the tiles take: {}",
             kernel.shared_size, target.name, target.shared_limit, listed(kernel, tiles)));
  }
  kernel.body.ops.insert(kernel.body.ops.begin(), std::move_iterator(tiles.begin()), std::move_iterator(tiles.end()));

  const std::int64_t local_limit = target.family == Family::cpu ? 2 << 20 : 512 << 10;  // bytes a thread
  walk(kernel.body, [&](const ir::Op& op) {
    if (allocates(kernel, op, ir::Space::local)) kernel.local_size += bytes_of(kernel, op);
    if (kernel.local_size <= local_limit) return;
    throw compile_error(
        op.where, text("this brings local memory to {} bytes, but a thread has {}", kernel.local_size, local_limit));
  });
}

}  // namespace bitlathe::passes
