#include "ops/matmul/bundled_plans.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/tuning.hpp"
#include "runtime/bundle/registry.hpp"

namespace bitlathe {
namespace {

GpuProblem problem_of(const PlanQuestion& question, const Target& target, bool batch_invariant) {
  GpuProblem problem =
      gpu_problem(*question.weight, question.tokens, question.operands.x, question.operands.y, batch_invariant);
  problem.target = &target;
  return problem;
}

}  // namespace

Request PlanQuestion::request(const GpuPlan& plan) const {
  return gpu_matmul_request(weight->scheme, weight->packing, weight->magnitudes.finite, plan, operands);
}

std::string PlanQuestion::key(const Target& target) const {
  return text("{} {} {} {}{}", target.name, problem_key(*weight, segment_of(tokens)), name_of(operands.x),
              name_of(operands.y), batch_invariant ? " invariant" : "");
}

std::vector<GpuPlan> PlanQuestion::plans(const Target& target, std::optional<GpuPlan> tuned) const {
  return ranked_plans(problem_of(*this, target, batch_invariant), tokens, tuned);
}

// No plan that keeps the order of the sums splits anything, so none depends on the shape. This is the one with the
// fewest threads that still make a fair block.
GpuPlan PlanQuestion::spare_plan(const Target& target) const {
  return std::ranges::min(ranked_plans(problem_of(*this, target, true), tokens, {}), {}, [](const GpuPlan& plan) {
    return std::tuple(plan.warps_n < 4, plan.warps_n, plan.row_tiles, -plan.warp_k_tiles);
  });
}

GpuPlan plan_at_hand(const PlanQuestion& question) {
  Device& device = *question.weight->device;
  if (auto* chooser = dynamic_cast<PlanChooser*>(&device)) return chooser->choose(question);
  const GpuOperands& operands = question.operands;
  const GpuPlan best =
      gpu_plans(*question.weight, question.tokens, operands.x, operands.y, question.batch_invariant).at(0);
  const auto has = [&](const Request& request) { return !bundle::offers(device.facts, request).empty(); };
  const auto is_there = [&](const GpuPlan& plan) {
    return has(question.request(plan)) && (!plan.has_split_k_pass() || has(add_terms_request(operands)));
  };
  std::vector<GpuPlan> others;
  for (const Target* built : bundle::usable_targets(device.facts)) {
    const Target target = bundle::as_run(*built, device.facts);
    const std::vector<GpuPlan> plans = question.plans(target);
    for (const std::string& stored : bundle::stored_choices(device.facts, question.key(target))) {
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
