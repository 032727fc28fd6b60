#include "ops/matmul/bundled_plans.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "ops/matmul/tuning.hpp"
#include "runtime/bundle/registry.hpp"

namespace bitlathe {

std::string PlanQuestion::key(const Target& target) const { return text("{} {} {}", target.name, problem, operands); }

// No plan that splits nothing depends on the shape. This is the one with the fewest threads that still make a fair
// block.
GpuPlan PlanQuestion::spare_plan(const Target& target) const {
  GpuPlan spare = std::ranges::min(plans(target, {}, true), {}, [](const GpuPlan& plan) {
    return std::tuple(plan.warps_n < 4, plan.warps_n, plan.row_tiles, -plan.warp_k_tiles, -plan.tokens, plan.resident);
  });
  if (has_invariant_split && spare.kernel == GpuPlan::gemm_wgmma) spare.stages = 3;  // which fit with any split
  return spare;
}

std::vector<GpuPlan> PlanQuestion::spare_plans(const Target& target) const {
  const GpuPlan spare = spare_plan(target);
  if (!has_invariant_split || spare.kernel != GpuPlan::gemm_wgmma) return {spare};
  std::vector<GpuPlan> all(invariant_splits.size(), spare);
  for (std::size_t i = 0; i < all.size(); ++i) all[i].split = invariant_splits.at(i);
  return all;
}

PlanChooser chooser_of(const GpuPlan* plan) {
  if (plan == nullptr) return {};
  return [chosen = *plan](const PlanQuestion& /*question*/) { return chosen; };
}

GpuPlan plan_at_hand(const Device& device, const PlanQuestion& question) {
  const Device::Facts& facts = device.facts;
  const GpuPlan best = question.plans(facts.target, tuned_plan(tuning_key(facts, question.problem)), false).at(0);
  const auto is_there = [&](const GpuPlan& plan) {
    return std::ranges::none_of(question.requests(plan),
                                [&](const Request& request) { return bundle::offers(facts, request).empty(); });
  };
  std::vector<GpuPlan> others;
  for (const Target* built : bundle::usable_targets(facts)) {
    const Target target = bundle::as_run(*built, facts);
    const std::vector<GpuPlan> plans = question.plans(target, {}, false);
    for (const std::string& stored : bundle::stored_choices(facts, question.key(target))) {
      const auto found = std::ranges::find_if(plans, [&](const GpuPlan& plan) { return to_string(plan) == stored; });
      if (found != plans.end() && is_there(*found)) return *found;
    }
    others.insert(others.end(), plans.begin(), plans.end());
    others.push_back(question.spare_plan(target));
  }
  if (others.empty() || is_there(best) || device.can_compile()) return best;
  const auto found = std::ranges::find_if(others, is_there);
  return found != others.end() ? *found : best;
}

}  // namespace bitlathe
