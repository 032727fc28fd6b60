#include <algorithm>

#include "graph/emit/kernels.hpp"
#include "graph/passes/late_tensors.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t thread_terms = 32;  // whose loads are under way together
constexpr std::int64_t least_parts = 4;

// The reduction over one part of its terms. They go in whole runs, if those lie along memory.
Expr part_of(Graph& graph, const Expr& reduction, const Expr& part, std::int64_t length, bool is_along) {
  Exprs bound = bound_axes(reduction);
  std::ranges::stable_sort(bound, std::greater(), std::bind_front(step_in_memory, flattened(reduction)));
  const std::int64_t width = is_along && surely_divides(Runs::usual_width, count_of(bound)) ? Runs::usual_width : 1;
  const Size runs = count_of(bound) / width;
  const Expr k = graph.fresh_axis(length);
  const Expr run = weighted_sum({part, quotient(k, width)}, {length / width, 1});
  const Expr term =
      fused(reduction->operands[0], bound, weighted_sum({clamped(run, runs), remainder(k, width)}, {width, 1}));
  const Expr within = select(inside(run, runs), term, identity_of(reduction->function, reduction->dtype));
  return make({Kind::reduce, reduction->dtype, {within, k}, reduction->numbers, reduction->function});
}

// Returns whether it split the reduction. One along memory has a block for each result, and any other a thread for each
// run of results.
bool split(Graph& graph, Group& group, const Expr& reduction, std::vector<Group>& groups, const Settings& settings) {
  if (reduction->axes.size() != group.loops.size() || find_all(reduction, Kind::reduce).size() > 1) return false;
  const bool is_along = runs_along_memory(flattened(reduction), group.loops);
  const std::int64_t results = count_of(group.loops).most();
  const std::int64_t blocks = is_along ? results : results / (Runs::usual_width * gpu_threads);
  const std::int64_t length = thread_terms * (is_along ? gpu_threads : 1);
  const Size terms = count_of(bound_axes(reduction));
  if (blocks >= settings.facts().processors || terms.most() < least_parts * length) return false;

  const Expr part = graph.fresh_axis(divided_up(terms, length));
  const Expr parts = stored_before(*group.result, part_of(graph, reduction, part, length, is_along),
                                   group.loops + Exprs{part}, graph, groups);
  if (!is_along) std::ranges::rotate(groups.back().loops, groups.back().loops.end() - 1);
  const Expr total =
      make({Kind::reduce, reduction->dtype, {parts, part}, {static_cast<int>(reduction->dtype)}, reduction->function});
  group.result->body = group.body = replaced(group.body, reduction, total);
  return true;
}

}  // namespace

void split_reductions(Graph& graph, std::vector<Group>& groups, const Settings& settings) {
  if (settings.is_for_cpu()) return;
  for (Group& group : std::exchange(groups, {})) {
    for (bool has_split = !group.product; std::exchange(has_split, false);) {
      for (const Expr& reduction : find_all(group.body, Kind::reduce))
        has_split |= split(graph, group, reduction, groups, settings);
    }
    groups.push_back(std::move(group));
  }
}

}  // namespace bitlathe::graph
