// A GPU's plan, where bundles have some of the kernels and there may be no compiler for the rest.
#pragma once

#include <string>
#include <vector>

#include "ops/matmul/requests.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

struct PlanQuestion {
  std::string problem;  // as a tuning table names it
  std::string operands;
  std::int64_t tokens;

  // Best first, for the weight's device with another's target. `in_order` allows only those that split nothing.
  std::function<std::vector<GpuPlan>(const Target& target, std::optional<GpuPlan> tuned, bool in_order)> plans;
  std::function<std::vector<Request>(const GpuPlan& plan)> requests;
  bool has_invariant_split = false;  // which the shape decides

  [[nodiscard]] std::string key(const Target& target) const;  // of a bundle's choice

  // One that suits every shape, and every card of the target's kind.
  [[nodiscard]] GpuPlan spare_plan(const Target& target) const;
  [[nodiscard]] std::vector<GpuPlan> spare_plans(
      const Target& target) const;  // with those of other shapes, if they differ
};

using PlanChooser = std::function<GpuPlan(const PlanQuestion& question)>;

// One that always takes this plan; or none, for null.
PlanChooser chooser_of(const GpuPlan* plan);

// A bundle's stored choice; else the best, if that is in a bundle or can be compiled; else the best that a bundle has.
GpuPlan plan_at_hand(const Device& device, const PlanQuestion& question);

}  // namespace bitlathe
