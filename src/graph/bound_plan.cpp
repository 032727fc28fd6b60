#include "graph/bound_plan.hpp"

#include <algorithm>

namespace bitlathe::graph {
namespace {

constexpr std::size_t most_replays = 16;

void run_all(const BoundPlan::Works& works, Stream stream) {
  for (const auto& work : works) (*work)(stream);
}

}  // namespace

const BoundPlan::Works& BoundPlan::bind(const Plan& plan, const Binding& binding, Device& device, Kernels& met) {
  const std::vector<std::byte*> before = std::exchange(bases_, {});  // so that all are bound again, if this fails
  const bool has_moved = point_ != binding.point;
  const auto is_new = [&](std::size_t base) { return before[base] != binding.bases[base]; };
  works_.resize(plan.steps.size());
  for (std::size_t i = 0; i < works_.size(); ++i) {
    const Step& step = plan.steps[i];
    if (!before.empty() && !(step.varies && has_moved) && std::ranges::none_of(step.bases, is_new)) continue;
    LaunchList list = step.launches(binding);
    if (!step.source && step.varies && !device.is_host()) met.merge(list.kernels());
    works_[i] = std::make_shared<const Work>(bound_to(device, std::move(list)));
  }
  std::tie(point_, bases_) = std::tie(binding.point, binding.bases);
  return works_;
}

void BoundPlan::run(const Plan& plan, const Binding& binding, Device& device, Kernels& met, Stream stream) {
  if (!binding.weights.empty()) return run_all(BoundPlan().bind(plan, binding, device, met), stream);
  if (!device.has_streams() || plan.steps.empty()) return run_all(bind(plan, binding, device, met), stream);
  const auto found = std::ranges::find_if(
      replays_, [&](const Replay& replay) { return replay.point == binding.point && replay.bases == binding.bases; });
  if (found == replays_.end()) {
    replays_.push_front({binding.point, binding.bases});
    if (replays_.size() > most_replays) replays_.pop_back();
    return run_all(bind(plan, binding, device, met), stream);
  }
  replays_.splice(replays_.begin(), replays_, found);
  if (!found->work) found->work = device.record(std::bind_front(run_all, bind(plan, binding, device, met)));
  found->work(stream);
}

}  // namespace bitlathe::graph
