#include "ops/gpu_plan.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "support/integers.hpp"

namespace bitlathe {
namespace {

constexpr int deepest_ring = 8;

std::int64_t records_in_tile(const Packing& packing) {
  return std::max<std::int64_t>(packing.tile_columns / packing.span, 1);
}

// Where records or wide codes take many registers, a warp can have only one tile of rows.
bool is_bulky(const GpuProblem& problem) {
  return problem.packing->tile_words > 512 || (problem.heavy && records_in_tile(*problem.packing) > 2);
}

void add_few_tokens(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  constexpr std::array<std::array<int, 3>, 10> shapes{
      {{1, 8, 2}, {1, 8, 1}, {1, 4, 2}, {1, 4, 1}, {2, 4, 2}, {2, 4, 1}, {2, 2, 2}, {4, 2, 2}, {4, 1, 2}, {4, 1, 1}}};
  const int tokens = 1 << problem.segment;
  for (const auto [warps_n, warps_k, row_tiles] : shapes) {
    if ((tokens <= 4 && warps_n == 4 && warps_k == 2) || (row_tiles > 1 && is_bulky(problem))) continue;
    if (tokens > 32 * warps_n) continue;  // the addresses of so much x would not stay in registers
    for (const int split : {1, 2, 4, 8}) {
      if (split > 1 &&
          (!problem.target->has("sm_90") || split * warps_k > std::min<std::int64_t>(16, problem.packing->k_tiles)))
        break;
      for (const int stages : {3, 5})
        plans.push_back({GpuPlan::few_tokens, tokens, warps_n, warps_k, row_tiles, split, stages});
    }
  }
}

void add_many_tokens(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  const int tokens = std::clamp(1 << problem.segment, 8, records_in_tile(*problem.packing) > 2 ? 32 : 64);
  for (const int warps : {4, 8}) {
    for (int row_tiles = 1; row_tiles <= (is_bulky(problem) ? 1 : 2); ++row_tiles) {
      plans.push_back({GpuPlan::many_tokens, tokens, warps, 1, row_tiles, 1, 3});
    }
  }
}

// ptxas serializes `wgmma` if a thread's registers do not suffice.
bool registers_suffice(const GpuPlan& plan, const GpuProblem& problem) {
  if (problem.int8_x) return plan.tokens <= 128 && plan.warps_n == 8 && plan.resident == 1;
  const std::int64_t for_each_tile = plan.tokens / 2 + problem.packing->tile_words / 32 + (problem.heavy ? 16 : 4);
  const int shared_out = plan.warps_n == 8 ? 96 : 168;
  return plan.row_tiles * for_each_tile + (problem.heavy ? 76 : 52) <= (plan.resident == 1 ? 232 : shared_out) &&
         (plan.row_tiles == 1 || (!is_bulky(problem) && (plan.resident == 1 || plan.warps_n == 4)));
}

void add_warpgroups(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  const int m = 1 << problem.segment;
  for (int tokens = std::clamp(m / 4, std::min(m, 32), 128); tokens <= std::min(m, 256); tokens *= 2) {
    for (const auto& [warps, row_tiles] : {std::pair(4, 1), {8, 1}, {4, 2}, {8, 2}}) {
      const std::int64_t jobs = ceil_div(problem.rows, tile_rows * warps * row_tiles) * (m / tokens);
      for (const int resident : {1, 2}) {
        for (const int split : {1, 2, 3, 4, 6, 8}) {
          if (split > 1 &&
              (jobs * split > std::int64_t{2} * resident * problem.processors || 2 * split > problem.packing->k_tiles))
            break;
          GpuPlan plan{GpuPlan::warpgroups, tokens, warps, 1, row_tiles, split, deepest_ring, resident};
          const std::int64_t room = (problem.target->shared_limit + 1024) / resident - 1024;
          while (plan.stages >= 3 && shared_size(plan, problem) > room) --plan.stages;
          if (plan.stages >= 3 && registers_suffice(plan, problem)) plans.push_back(plan);
        }
      }
    }
  }
}

}  // namespace

int segment_of(std::int64_t m) {
  return std::min(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(m - 1))), last_segment);
}

std::int64_t shared_size(const GpuPlan& plan, const GpuProblem& problem) {
  const Packing& packing = *problem.packing;
  const std::int64_t block_tiles = std::int64_t{plan.warps_n} * plan.row_tiles;
  const std::int64_t tables =
      round_up(block_tiles * std::max<std::int64_t>(records_in_tile(packing) * packing.record_size, 16), 128);
  const std::int64_t ring = plan.stages * (block_tiles * 4 * packing.tile_words + tables +
                                           plan.tokens * packing.tile_columns * (problem.int8_x ? 1 : 2));
  const std::int64_t inbox = round_up(block_tiles * ceil_div(plan.tokens, 8), plan.split) * 512;
  if (plan.kernel != GpuPlan::warpgroups)
    return plan.warps_k * (ring + (plan.kernel == GpuPlan::few_tokens ? inbox : 0)) + 256;
  return round_up(plan.split > 1 ? std::max(ring, inbox) : ring + std::int64_t{plan.warps_n} * 1024, 1024) + 256;
}

std::vector<GpuPlan> gpu_plans(const GpuProblem& problem) {
  const bool has_warpgroups = problem.may_round_weights && !problem.batch_invariant && problem.target->has("sm_90a");
  const int most_for_few = has_warpgroups || is_bulky(problem) ? 5 : 6;
  std::vector<GpuPlan> plans;
  const auto drop_misfits = [&] {
    std::erase_if(plans,
                  [&](const GpuPlan& plan) { return shared_size(plan, problem) > problem.target->shared_limit; });
  };
  if (problem.segment <= most_for_few && !problem.batch_invariant) add_few_tokens(problem, plans);
  if (problem.segment >= 4 && has_warpgroups) add_warpgroups(problem, plans);
  drop_misfits();
  if (plans.empty()) add_many_tokens(problem, plans);
  drop_misfits();
  std::ranges::stable_sort(plans, {}, [&](const GpuPlan& plan) { return estimated_time(plan, problem); });
  return plans;
}

}  // namespace bitlathe
