#include <algorithm>
#include <limits>

#include "graph/kernels.hpp"
#include "support/integers.hpp"
#include "support/text.hpp"
#include "types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t cpu_width = 64;
constexpr std::int64_t cpu_block_work = 1 << 13;  // elements, so that a block outlasts the handing out of it
constexpr std::int64_t gpu_tile = 512;
constexpr std::int64_t shortest_row = 16;  // that is worth reducing across lanes

// A reduction along memory is done across lanes, even if nothing is left for the columns.
bool runs_along_memory(const Expr& reduction, const Exprs& loops) {
  const Exprs bound = bound_axes(reduction);
  return count_of(bound) >= shortest_row &&
         (loops.empty() || std::ranges::any_of(bound, [&](const Expr& axis) {
            return step_in_memory(reduction, axis) < step_in_memory(reduction, loops.back());
          }));
}

}  // namespace

std::int64_t step_in_memory(const Expr& expr, const Expr& axis) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (const Expr& one : find_all(expr, Kind::load)) {
    if (!one->is_constant && depends_on(one, axis)) least = std::min(least, stride_along(one->operands[0], axis));
  }
  return least;
}

std::size_t fusable_suffix(Graph& graph, const Exprs& flattened, const Exprs& axes) {
  std::size_t count = std::min<std::size_t>(axes.size(), 1);
  for (bool is_plain = true; is_plain && count < axes.size(); count += is_plain ? 1 : 0) {
    const Exprs last(axes.end() - count - 1, axes.end());
    const Expr counter = graph.fresh_axis(count_of(last));
    for (const Expr& expr : flattened) {
      visit(fused(expr, last, counter), [&](const Expr& one) {
        is_plain &= (one->kind != Kind::quotient && one->kind != Kind::remainder) || !depends_on(one, counter);
      });
    }
  }
  return count;
}

KernelText loops_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const Expr body = flattened(cast(group.body, group.result->storage));
  const Expr offset = weighted_sum(group.index, group.result->strides);
  Exprs reductions = find_all(body, Kind::reduce);
  std::optional<Exprs> for_rows = row_axes(group.loops, reductions);
  if (!for_rows && !reductions.empty() && runs_along_memory(reductions.back(), group.loops)) for_rows = group.loops;
  const Exprs rows = for_rows.value_or(
      Exprs(group.loops.begin(), group.loops.end() - fusable_suffix(graph, {body, offset}, group.loops)));
  Exprs columns = group.loops;
  std::erase_if(columns, [&](const Expr& loop) { return std::ranges::count(rows, loop) > 0; });
  const auto is_for_rows = [&](const Expr& one) {
    return for_rows && std::ranges::none_of(columns, std::bind_front(depends_on, one));
  };
  std::ranges::stable_partition(reductions, is_for_rows);

  KernelText kernel;
  kernel.library = "loops";
  KernelText::Parameters parameters{{"row", graph.fresh_axis(count_of(rows))},
                                    {"column", graph.fresh_axis(count_of(columns))}};
  const auto placed = [&](const Expr& expr) {
    return fused(fused(with_arguments(expr, reductions), rows, parameters[0].second), columns, parameters[1].second);
  };
  kernel.define_store(parameters, *group.result, placed(offset));
  std::array<std::string, 2> lists;  // of the reductions for rows, and for elements
  std::int64_t widest = count_of(columns);
  std::int64_t row_work = 0;
  std::int64_t element_work = 1;
  for (std::int64_t i = 0; const Expr& reduction : reductions) {
    Exprs bound = bound_axes(reduction);
    std::ranges::stable_sort(bound, std::greater(), std::bind_front(step_in_memory, reduction));
    const std::int64_t count = count_of(bound);
    KernelText::Parameters own = parameters;
    const Expr counter = own.emplace(own.begin() + 2, "k", graph.fresh_axis(count))->second;
    kernel.define(text("term{}", i), own, fused(placed(reduction->operands[0]), bound, counter));
    const std::string combiner = kernel.combiner(reduction->function, reduction->dtype);
    lists.at(is_for_rows(reduction) ? 0 : 1) += text("(term{}, {}, {}), ", i, combiner, kernel.number(count));
    (is_for_rows(reduction) ? row_work : element_work) += count;
    if (is_for_rows(reduction)) widest = std::max(widest, count);
    parameters.emplace_back(text("r{}", i), argument(i, reduction->dtype));
    ++i;
  }
  kernel.define("result", parameters, placed(body));

  const bool on_cpu = settings.device->facts.target.family == Family::cpu;
  const std::int64_t width = std::min(rounded(widest), on_cpu ? cpu_width : gpu_tile);
  const std::int64_t height = on_cpu ? 1 : std::min(gpu_tile / width, rounded(count_of(rows)));
  const std::int64_t block_work = on_cpu ? std::max(cpu_block_work / rounded(element_work), width) : width;
  const std::int64_t span = for_rows ? count_of(columns) : block_work;
  const std::int64_t block_rows = on_cpu ? ceil_div(block_work, std::min(span, count_of(columns)) + row_work) : height;
  kernel.add(text("    loops = L.Loops({}, ({}, {}))\n",
                  kernel.numbers({count_of(rows), count_of(columns), block_rows, span}), height, width));
  kernel.add(
      text("    with T.grid(loops.blocks, threads=128) as block:\n        loops.run(block, [{}], [{}], result, store, "
           "T.{})\n",
           lists[0], lists[1], name_of(group.result->storage)));
  return kernel;
}

}  // namespace bitlathe::graph
