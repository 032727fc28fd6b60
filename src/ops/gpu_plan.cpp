#include "ops/gpu_plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/integers.hpp"

namespace bitlathe {
namespace {

constexpr int last_segment = 7;

std::int64_t shared_size(const GpuPlan& plan, const Packing& packing) {
  const std::int64_t records = std::max<std::int64_t>(packing.tile_columns / packing.span * packing.record_size,
                                                      std::max<std::int64_t>(packing.record_size, 16));
  const std::int64_t block_tiles = std::int64_t{plan.warps_n} * plan.row_tiles;
  const std::int64_t stage = block_tiles * (4 * packing.tile_words + records) + plan.tokens * packing.tile_columns * 2;
  const std::int64_t inbox = plan.kernel == GpuPlan::many_tokens ? 0 : round_up(block_tiles * ceil_div(plan.tokens, 8), plan.split) * 512;
  return plan.warps_k * (plan.stages * stage + inbox) + 512;
}

// Microseconds, roughly. The slowest of three things sets the pace: memory, an SM's issue rate, and the chain of one
// warp's steps. The constants were fitted to an H100.
double cost(const GpuPlan& plan, const Packing& packing, std::int64_t rows, int processors) {
  const int warps = plan.warps_n * plan.warps_k;
  const std::int64_t blocks = ceil_div(rows, tile_rows * plan.warps_n * plan.row_tiles) * plan.split;
  const std::int64_t per_processor = ceil_div(blocks, processors);
  const std::int64_t resident =
      std::clamp<std::int64_t>((228 << 10) / (shared_size(plan, packing) + 1024), 1, 24 / warps);
  const auto waves = static_cast<double>(ceil_div(per_processor, resident));
  const auto steps = static_cast<double>(ceil_div(packing.k_tiles, std::int64_t{plan.split} * plan.warps_k));
  const auto token_tiles = static_cast<double>(ceil_div(plan.tokens, 8));
  const double memory = static_cast<double>(ceil_div(rows, tile_rows) * packing.k_tiles * packing.tile_words) * 4 / 3e6;
  const double issue = static_cast<double>(per_processor) * steps *
                       (warps * plan.row_tiles * (0.008 + 0.019 * token_tiles) + plan.warps_k * plan.tokens * 0.0008);
  const double chain = waves * (2.2 + steps * (0.7 / (plan.stages - 1) + plan.row_tiles * (0.07 + 0.06 * token_tiles)));
  return std::cbrt(std::pow(memory, 3) + std::pow(issue, 3) + std::pow(chain, 3)) +
         (plan.split > 1 ? 2 + 0.2 * waves * std::log2(plan.split) : 0);
}

}  // namespace

int segment_of(std::int64_t m) {
  return std::min(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(m - 1))), last_segment);
}

std::vector<GpuPlan> gpu_plans(const Packing& packing, std::int64_t rows, int segment, bool batch_invariant,
                               const Target& target, int processors) {
  std::vector<GpuPlan> plans;
  if (batch_invariant || segment == last_segment) {
    const int tokens = std::clamp(1 << segment, 8, packing.span < 64 ? 32 : 64);  // short spans need more registers
    plans = {{1, tokens, 4, 1, 2, 1, 3}, {1, tokens, 4, 1, 1, 1, 3}};
  } else {
    for (const int split : {1, 2, 4, 8}) {
      if (split > 1 && !target.has("sm_90")) break;
      const int tokens = 1 << segment;
      if (tokens <= 8)
        plans.insert(plans.end(), {{0, tokens, 1, 8, 2, split, 5}, {0, tokens, 1, 8, 1, split, 3}});
      plans.insert(plans.end(), {{0, tokens, 1, 4, 2, split, 3}, {0, tokens, 4, 1, 2, split, 3}});
    }
  }
  std::erase_if(plans, [&](const GpuPlan& plan) { return shared_size(plan, packing) > target.shared_limit; });
  std::ranges::stable_sort(plans, {}, [&](const GpuPlan& plan) { return cost(plan, packing, rows, processors); });
  return plans;
}

}  // namespace bitlathe
