#include "graph/bound_plan.hpp"

#include <algorithm>

namespace bitlathe::graph {
namespace {

std::shared_ptr<BoundList> bound(const Step& step, const Binding& binding, const BoundPlan::Context& context) {
  LaunchList list = step.launches(binding);
  if (!step.source && step.varies && !context.device->is_host()) context.met->merge(list.kernels());
  const bool shares = list.workspace_size > 0 && context.workspace != nullptr;
  Buffer workspace = shares ? context.workspace->of_size(*context.device, list.workspace_size) : nullptr;
  return std::make_shared<BoundList>(*context.device, std::move(list), std::move(workspace));
}

}  // namespace

Buffer Workspace::of_size(Device& device, std::int64_t size) {
  if (size > size_) {
    const std::int64_t room = std::max(size, size_ * 3 / 2);
    std::tie(memory_, size_) = std::pair(device.allocate(room), room);
  }
  return memory_;
}

// By times on an H200: a node's update takes the host 0.5 to 2 microseconds, and the GPU idles for 2.5 between graphs.
// So the first has few steps that may change, and each has half as many again as the one before.
std::vector<BoundPlan::Chunk> BoundPlan::chunks_of(const Plan& plan) {
  const auto is_port = [&](std::size_t base) { return base != plan.arena(); };
  std::vector<Chunk> chunks;
  for (std::size_t end = 0, most_changing = 4; end < plan.steps.size(); most_changing += most_changing / 2) {
    const std::size_t begin = end;
    for (std::size_t changing = 0; end < plan.steps.size() && changing < most_changing; ++end)
      changing += plan.steps[end].varies || std::ranges::any_of(plan.steps[end].bases, is_port) ? 1 : 0;
    chunks.push_back({begin, end});
  }
  return chunks;
}

void BoundPlan::bind_chunks(const Plan& plan, const Binding& binding, const Context& context,
                            const std::function<void(Chunk&)>& when_bound) {
  const std::vector<std::byte*> before = std::exchange(bases_, {});  // so that all are bound again, if this fails
  const bool has_moved = point_ != binding.point;
  const auto is_new = [&](std::size_t base) { return before[base] != binding.bases[base]; };
  if (chunks_.empty()) chunks_ = chunks_of(plan);
  lists_.resize(plan.steps.size());
  for (Chunk& chunk : chunks_) {
    for (std::size_t i = chunk.begin; i < chunk.end; ++i) {
      const Step& step = plan.steps[i];
      if (!before.empty() && !(step.varies && has_moved) && std::ranges::none_of(step.bases, is_new)) continue;
      const bool is_updated = !before.empty() && step.update &&
                              lists_[i]->update(std::bind_front(std::cref(step.update), std::cref(binding)));
      if (!is_updated) lists_[i] = bound(step, binding, context);
    }
    when_bound(chunk);
  }
  std::tie(point_, bases_) = std::tie(binding.point, binding.bases);
}

const BoundPlan::Lists& BoundPlan::bind(const Plan& plan, const Binding& binding, const Context& context) {
  bind_chunks(plan, binding, context, [](Chunk& /*bound*/) {});
  return lists_;
}

void BoundPlan::run(const Plan& plan, const Binding& binding, const Context& context, Stream stream) {
  const auto run_each = [&](const Lists& lists) {
    for (const auto& list : lists) (*list)(stream);
  };
  if (!binding.weights.empty()) return run_each(BoundPlan().bind(plan, binding, context));
  if (context.device->is_host()) return run_each(bind(plan, binding, context));
  try {
    bind_chunks(plan, binding, context, [&](Chunk& chunk) {
      chunk.graphs.run(*context.device, std::span(lists_).subspan(chunk.begin, chunk.end - chunk.begin), stream);
    });
  } catch (...) {
    context.device->synchronize(stream);  // what has started uses the caller's arrays
    throw;
  }
}

}  // namespace bitlathe::graph
