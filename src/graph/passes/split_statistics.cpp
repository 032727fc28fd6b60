#include <algorithm>

#include "graph/passes/late_tensors.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {

void split_statistics(Graph& graph, std::vector<Group>& groups, const Settings& settings) {
  if (!settings.is_for_cpu()) return;
  for (Group& group : std::exchange(groups, {})) {
    const std::optional<Exprs> rows = row_axes(group.loops, find_all(group.body, Kind::reduce));
    const bool lie_side_by_side = !group.product && rows && !rows->empty() && same(rows->back(), group.loops.back());
    while (lie_side_by_side) {
      const Exprs reductions = find_all(group.body, Kind::reduce);
      if (reductions.empty() || reductions[0]->axes.size() == group.loops.size()) break;
      Exprs axes;
      std::ranges::copy_if(group.loops, std::back_inserter(axes), std::bind_front(depends_on, reductions[0]));
      const Expr statistic = stored_before(*group.result, reductions[0], axes, graph, groups);
      group.result->body = group.body = replaced(group.body, reductions[0], statistic);
    }
    groups.push_back(std::move(group));
  }
}

}  // namespace bitlathe::graph
