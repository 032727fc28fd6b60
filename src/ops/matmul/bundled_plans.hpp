// A GPU's plan, where bundles have some of the kernels and there may be no compiler for the rest.
#pragma once

#include <string>
#include <vector>

#include "ops/matmul/requests.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

struct PlanQuestion {
  const PackedWeight* weight;
  std::int64_t tokens;
  GpuOperands operands;
  bool batch_invariant;

  [[nodiscard]] Request request(const GpuPlan& plan) const;
  [[nodiscard]] std::string key(const Target& target) const;  // of a bundle's choice

  // Best first, for this device with another's target.
  [[nodiscard]] std::vector<GpuPlan> plans(const Target& target, std::optional<GpuPlan> tuned = {}) const;

  // One that suits every shape, and every card of the target's kind.
  [[nodiscard]] GpuPlan spare_plan(const Target& target) const;
};

// A device that is also this chooses its plans itself.
class PlanChooser {
 public:
  PlanChooser() = default;
  PlanChooser(const PlanChooser&) = delete;
  PlanChooser& operator=(const PlanChooser&) = delete;
  virtual ~PlanChooser() = default;

  virtual GpuPlan choose(const PlanQuestion& question) = 0;
};

// A bundle's stored choice; else the best, if that is in a bundle or can be compiled; else the best that a bundle has.
GpuPlan plan_at_hand(const PlanQuestion& question);

}  // namespace bitlathe
