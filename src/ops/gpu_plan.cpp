#include "ops/gpu_plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/integers.hpp"

namespace bitlathe {
namespace {

constexpr int last_segment = 7;

std::int64_t shared_size(const GpuPlan& plan, const Packing& packing) {
  const std::int64_t records = std::max<std::int64_t>(packing.tile_columns / packing.span * packing.record_size, std::max<std::int64_t>(packing.record_size, 16));
  const std::int64_t block_tiles = std::int64_t{plan.warps_n} * plan.row_tiles;
  const std::int64_t stage = block_tiles * (4 * packing.tile_words + records) + plan.tokens * packing.tile_columns * 2;
  const std::int64_t inbox = plan.any_tokens ? 0 : round_up(block_tiles * ceil_div(plan.tokens, 8), plan.split) * 512;
  return plan.warps_k * (plan.stages * stage + inbox) + 512;
}

double cost(const GpuPlan& plan, const Packing& packing, std::int64_t rows, int processors) {
  const std::int64_t blocks = ceil_div(rows, tile_rows * plan.warps_n * plan.row_tiles) * plan.split;
  return std::abs(std::log(static_cast<double>(blocks) / (2 * processors))) + 0.01 * plan.split + 0 * packing.k_tiles;
}

}  // namespace

int segment_of(std::int64_t m) { return std::min(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(m - 1))), last_segment); }

std::vector<GpuPlan> gpu_plans(const Packing& packing, std::int64_t rows, int segment, bool batch_invariant, const Target& target, int processors) {
  std::vector<GpuPlan> plans;
  if (batch_invariant || segment == last_segment) {
    const int tokens = std::clamp(1 << segment, 8, 64);
    plans = {{true, tokens, 4, 1, 2, 1, 3}, {true, tokens, 4, 1, 1, 1, 3}};
  } else {
    for (const int split : {1, 2, 4, 8}) {
      if (split > 1 && !target.has("sm_90")) break;
      plans.push_back({false, 1 << segment, 4, 1, 1, split, 4});
      plans.push_back({false, 1 << segment, 2, 2, 1, split, 3});
    }
  }
  std::erase_if(plans, [&](const GpuPlan& plan) { return shared_size(plan, packing) > target.shared_limit; });
  std::ranges::stable_sort(plans, {}, [&](const GpuPlan& plan) { return cost(plan, packing, rows, processors); });
  return plans;
}

}  // namespace bitlathe
