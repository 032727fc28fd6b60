#include <algorithm>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "graph/emit/kernels.hpp"

namespace bitlathe::graph {

// Updates that differ along an axis of the destination cannot meet. Nor does it matter if atomic ones do.
KernelText scatter_kernel(Graph& graph, const Group& group, const Settings& settings) {
  constexpr int lines_in_block = 128;
  const Family family = settings.facts().target.family;
  const DType storage = group.result->storage;
  const bool is_atomic = family == Family::cuda && group.combine == Function::add &&
                         (storage == DType::float32 || storage == DType::int32);
  Exprs apart;
  Exprs meeting;
  for (const Expr& loop : group.loops)
    (is_atomic || std::ranges::any_of(group.index, std::bind_front(same, loop)) ? apart : meeting).push_back(loop);
  const Expr line = graph.fresh_axis(count_of(apart));
  const Expr turn = graph.fresh_axis(count_of(meeting));
  const auto placed = [&](const Expr& expr) { return fused(fused(flattened(expr), apart, line), meeting, turn); };

  KernelText kernel("scatter");
  kernel.define_update({{"line", line}, {"turn", turn}}, *group.result,
                       placed(weighted_sum(group.index, group.result->strides)), placed(group.body), *group.combine,
                       is_atomic);
  const std::string work = text("Scatter({}, {})", kernel.numbers(extents_of({line, turn})), lines_in_block);
  family == Family::cpu
      ? kernel.add_cpu_grid(work, "F.go_on, update")
      : kernel.add_gpu_grid(work, "update", {ceil_div(extent_of(line).most(), lines_in_block), lines_in_block});
  return kernel;
}

}  // namespace bitlathe::graph
