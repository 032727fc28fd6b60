#include <algorithm>

#include "graph/passes/late_tensors.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

// A GPU has a block for each row, which is slow for a large tensor whose rows are few or lie side by side.
bool pays(const Group& group, const Exprs& rows, const Settings& settings) {
  constexpr std::int64_t large_tensor = 1 << 18;
  constexpr std::int64_t long_row = 1 << 15;
  const bool lie_side_by_side = !rows.empty() && same(rows.back(), group.loops.back());
  if (settings.is_for_cpu()) return lie_side_by_side;
  const std::int64_t count = count_of(rows).most();
  const std::int64_t elements = count_of(group.loops).most();
  return lie_side_by_side ? elements >= large_tensor
                          : count < settings.facts().processors && elements >= long_row * count;
}

}  // namespace

void split_statistics(Graph& graph, std::vector<Group>& groups, const Settings& settings) {
  for (Group& group : std::exchange(groups, {})) {
    const std::optional<Exprs> rows = row_axes(group.loops, find_all(group.body, Kind::reduce));
    const bool is_split = !group.product && rows && pays(group, *rows, settings);
    const auto split = [&](const Expr& statistic) {
      Exprs axes;
      std::ranges::copy_if(group.loops, std::back_inserter(axes), std::bind_front(depends_on, statistic));
      return stored_before(*group.result, statistic, axes, graph, groups);
    };
    const auto is_statistic = [&](const Expr& expr) {
      return expr->axes.size() <= rows->size() && !find_all(expr, Kind::reduce).empty() &&
             std::ranges::count_if(*rows, std::bind_front(depends_on, expr)) == std::ssize(expr->axes);
    };
    while (is_split) {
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
