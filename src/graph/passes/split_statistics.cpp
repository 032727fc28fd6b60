#include <algorithm>

#include "graph/passes/late_tensors.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {

void split_statistics(Graph& graph, std::vector<Group>& groups, const Settings& settings) {
  if (!settings.is_for_cpu()) return;
  for (Group& group : std::exchange(groups, {})) {
    const std::optional<Exprs> rows = row_axes(group.loops, find_all(group.body, Kind::reduce));
    const bool lie_side_by_side = !group.product && rows && !rows->empty() && same(rows->back(), group.loops.back());
    const auto split = [&](const Expr& statistic) {
      Exprs axes;
      std::ranges::copy_if(group.loops, std::back_inserter(axes), std::bind_front(depends_on, statistic));
      return stored_before(*group.result, statistic, axes, graph, groups);
    };
    const auto is_statistic = [&](const Expr& expr) {
      return expr->axes.size() <= rows->size() && !find_all(expr, Kind::reduce).empty() &&
             std::ranges::count_if(*rows, std::bind_front(depends_on, expr)) == std::ssize(expr->axes);
    };
    while (lie_side_by_side) {
      const Exprs reductions = find_all(group.body, Kind::reduce);
      if (reductions.empty() || !is_statistic(reductions[0])) break;
      Expr statistic = reductions[0];  // and then all that follows from it alone
      visit(group.body, [&](const Expr& expr) {
        if (is_statistic(expr) && find_all(expr, Kind::reduce).size() == 1 &&
            std::ranges::count(expr->operands, statistic->key, &Node::key) > 0)
          statistic = expr;
      });
      group.result->body = group.body = replaced(group.body, statistic, split(statistic));
    }
    groups.push_back(std::move(group));
  }
}

}  // namespace bitlathe::graph
