// Which plan a mixture of experts gets on CUDA. kernels/moe/cuda_routing.py explains pairs and expert blocks.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/tuning.hpp"
#include "ops/moe/experts.hpp"

namespace bitlathe {
namespace {

// How many pairs an expert block can hold.
constexpr std::array token_widths{1, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160};

std::int64_t bucket_of(std::int64_t pairs) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::min(pairs, most_planned_pairs)));
}

// If tokens pick their experts about evenly.
double expected_expert_blocks(int width, double pairs, double experts) {
  if (width == 1) return pairs;
  const double mean = pairs / experts;
  if (mean > 8 * width) return pairs / width + experts / 2;
  constexpr double unevenness = 0.1;  // of the experts' popularity
  const double spread = std::sqrt(2 * (mean + std::pow(unevenness * mean, 2)));
  double expert_blocks = 1 - std::exp(-mean);
  for (int full = 1; full * width < mean + 3 * spread; ++full)
    expert_blocks += std::erfc((full * width + 0.5 - mean) / spread) / 2;
  return expert_blocks * experts;
}

// Best first, by times on an H100.
std::array<int, token_widths.size()> ranked_widths(const PackedWeight& weight, std::int64_t pairs) {
  const auto experts = static_cast<double>(weight.shape[0]);
  constexpr double decoding = 85;      // an expert block's weights take as long as multiplying them with so many tokens
  constexpr double bandwidth = 2.7e6;  // bytes a microsecond, which an expert block of 8 reaches
  constexpr double sorting = 6;        // microseconds
  const double for_token = static_cast<double>(weight.size) / experts / bandwidth / (decoding + 8);
  std::array<std::pair<double, int>, token_widths.size()> times{};
  std::ranges::transform(token_widths, times.begin(), [&](int width) {
    const double expert_blocks = expected_expert_blocks(width, static_cast<double>(pairs), experts);
    return std::pair(expert_blocks * (decoding + std::max(width, 8)) * for_token + (width > 1 ? sorting : 0), width);
  });
  std::ranges::sort(times);
  std::array<int, token_widths.size()> ranked{};
  std::ranges::transform(times, ranked.begin(), [](const auto& time) { return time.second; });
  return ranked;
}

// Weights cannot be fetched before the routes are known, so nothing is gained by leaving room for the next kernel. A
// ring of over half a multiprocessor keeps two blocks from landing on one; a still deeper ring is slower.
GpuPlan alone(GpuPlan plan, const GpuProblem& problem) {
  while (plan.stages < 16 && shared_size(plan, problem) <= problem.target->shared_limit / 2) ++plan.stages;
  return plan;
}

std::vector<GpuPlan> plans_of_width(const PackedWeight& weight, const Target& target, int width, std::int64_t pairs,
                                    DType x, DType y, bool requantized = false) {
  const auto tokens = static_cast<int>(std::bit_ceil(static_cast<unsigned>(width)));
  const auto bucket = static_cast<double>(bucket_of(pairs));
  GpuProblem problem = gpu_problem(weight, tokens, x, y, false);
  problem.target = &target;
  problem.requantized = problem.rounds_scales = requantized;
  problem.rows *= std::llround(std::ceil(expected_expert_blocks(width, bucket, static_cast<double>(weight.shape[0]))));
  std::vector<GpuPlan> plans;
  for (GpuPlan plan : gpu_plans(problem)) {
    if (!plan.has_ring() || plan.tokens != tokens || (plan.split > 1 && !is_direct(plan))) continue;
    if (width < tokens) plan = narrowed(plan, width, problem);
    plans.push_back(plan.kernel == GpuPlan::gemv_tma ? alone(plan, problem) : plan);
  }
  if (problem.rows >
      std::int64_t{256} * problem.processors) {  // with so many jobs, these were always within 6% of the best
    std::ranges::stable_partition(plans, [&](const GpuPlan& plan) {
      if (width == 8) return plan.warps_n == 8 && plan.warp_k_tiles == 2;
      return width > 8 && plan.kernel == GpuPlan::gemm_wgmma && plan.row_tiles == 2 && plan.warps_k == 1;
    });
  }
  if (width == 1) {
    const std::vector<GpuPlan> tall = tall_plans(problem);
    const bool has_many_tiles = problem.rows > 10 * tile_rows * problem.processors;  // fewer need a split of K
    plans.insert(has_many_tiles ? plans.begin() : plans.end(), tall.begin(), tall.end());
  }
  if (!plans.empty()) return plans;
  problem.batch_invariant = true;  // which splits nothing
  return gpu_plans(problem);
}

}  // namespace

std::vector<GpuPlan> experts_plans(const PackedWeight& weight, std::int64_t pairs, DType x, DType y) {
  const std::array ranked = ranked_widths(weight, pairs);
  std::vector<GpuPlan> plans;
  for (const int width : std::span(ranked).first(3)) {
    for (const GpuPlan& plan : plans_of_width(weight, weight.facts.target, width, pairs, x, y)) {
      if (std::ranges::count(plans, plan) == 0) plans.push_back(plan);
    }
  }
  return plans;
}

ExpertsLoad::ExpertsLoad(const PackedWeight& weight, std::int64_t given_pairs, bool must_sort)
    : pairs(bucket_of(given_pairs)) {
  const std::array ranked = ranked_widths(weight, std::min(given_pairs, most_planned_pairs));
  width = ranked[must_sort && ranked[0] == 1 ? 1 : 0];
}

Request experts_request(const PackedWeight& weight, const GpuPlan& plan, const GpuOperands& operands, DType ids) {
  return gpu_experts_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands,
                             is_direct(plan) ? std::optional(ids) : std::nullopt);
}

// The spare plans have expert blocks of 32, as do the invariant ones.
PlanQuestion experts_question(const PackedWeight& weight, ExpertsLoad load, const GpuOperands& operands, DType ids) {
  const auto plans = [=, &weight](const Target& target, std::optional<GpuPlan> /*tuned*/, bool in_order) {
    if (!in_order && !operands.batch_invariant)
      return plans_of_width(weight, target, load.width, load.pairs, operands.x, operands.epilogue.y,
                            operands.requantized);
    GpuProblem problem = gpu_problem(weight, 32, operands.x, operands.epilogue.y, true);
    problem.target = &target;
    problem.requantized = operands.requantized;
    problem.may_round_weights &= operands.batch_invariant || operands.requantized;
    return gpu_plans(problem);
  };
  const auto requests = [=, &weight](const GpuPlan& plan) {
    return std::vector{experts_request(weight, plan, operands, ids)};
  };
  return {text("{} experts {} {}", weight.shape[0], problem_key(weight, segment_of(load.width)), load.pairs),
          text("{} {} {}{}", name_of(operands.x), name_of(operands.epilogue.y), load.width,
               operands.batch_invariant ? " invariant"
               : operands.requantized   ? " requantized"
                                        : ""),
          load.pairs, plans, requests};
}

}  // namespace bitlathe
