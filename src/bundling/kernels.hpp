// The kernels and the plans that a bundle gets for one target.
#pragma once

#include "ops/matmul/bundled_plans.hpp"
#include "ops/matmul/tuning.hpp"
#include "runtime/bundle/file.hpp"
#include "runtime/launch.hpp"

namespace bitlathe::bundle {

class TargetKernels {
 public:
  // A plan of `tuned` is taken whatever card it was measured on, if the target allows it.
  TargetKernels(const Target& target, TuningTable tuned) : facts(usual_facts(target)), tuned_(std::move(tuned)) {}

  const Device::Facts& facts;

  void add(const Request& request);
  void add(const Kernels& kernels);

  // It notes each of its choices, and adds the kernels of the spare plan.
  PlanChooser chooser();

  // Compiles them all. `progress` is told how many are done, and of how many.
  void add_to(Draft& draft, const std::function<void(std::size_t, std::size_t)>& progress);

 private:
  TuningTable tuned_;
  std::map<std::string, Request> requests_;  // by their keys
  // By a question's key and tokens: the plan that it gets, and the spare ones.
  std::map<std::pair<std::string, std::int64_t>, std::pair<GpuPlan, std::vector<GpuPlan>>> choices_;
};

}  // namespace bitlathe::bundle
