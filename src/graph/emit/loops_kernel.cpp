#include <algorithm>
#include <limits>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "graph/emit/kernels.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t cpu_width = 64;
constexpr std::int64_t cpu_block_work = 1 << 13;  // elements, so that a block outlasts the handing out of it
constexpr std::int64_t shortest_vector = 8;       // on a CPU; with fewer columns, the next axis takes their place
constexpr std::int64_t many_rows = 1024;   // with which a thread takes four runs, so that a row stays within a warp
constexpr std::int64_t shortest_row = 16;  // that is worth reducing across lanes

// The kernel's expressions in terms of a row and a column. Reduction i is `argument(i)`, and those for rows come first.
struct Nest {
  struct Reduction {
    Expr term;
    Expr counter;
    Function combine;
    DType dtype;
    bool is_for_rows;
  };

  Expr row;
  Expr column;
  bool takes_whole_rows;
  Expr body = {};
  Expr offset = {};
  std::vector<Reduction> reductions = {};
};

// A GPU's thread stores a whole run, even if that takes a division.
std::ptrdiff_t column_axes(Graph& graph, const Exprs& flattened, const Exprs& loops, bool on_cpu) {
  const auto count = static_cast<std::ptrdiff_t>(fusable_suffix(graph, flattened, loops));
  const auto fills_runs = [&](std::ptrdiff_t axes) {
    return surely_divides(Runs::usual_width, count_of(Exprs(loops.end() - axes, loops.end())));
  };
  const bool is_short = count_of(Exprs(loops.end() - count, loops.end())).most() < Runs::usual_width;
  return !on_cpu && is_short && count < std::ssize(loops) && fills_runs(count + 1) ? count + 1 : count;
}

Nest nest_of(Graph& graph, const Group& group, bool on_cpu) {
  const Expr body = flattened(group.body);
  const Expr offset = flattened(weighted_sum(group.index, group.result->strides));
  Exprs reductions = find_all(body, Kind::reduce);
  std::optional<Exprs> for_rows = row_axes(group.loops, reductions);
  if (!for_rows && !reductions.empty() && runs_along_memory(reductions.back(), group.loops)) for_rows = group.loops;
  Exprs columns = group.loops;
  const bool is_short = columns.size() > 1 && extent_of(columns.back()).most() < shortest_vector &&
                        fusable_suffix(graph, {body, offset}, columns) == 1;
  if (on_cpu && is_short && extent_of(columns.end()[-2]).most() >= cpu_width)
    std::swap(columns.end()[-2], columns.back());
  const Exprs rows =
      for_rows.value_or(Exprs(columns.begin(), columns.end() - column_axes(graph, {body, offset}, columns, on_cpu)));
  std::erase_if(columns, [&](const Expr& loop) { return std::ranges::count(rows, loop) > 0; });
  const auto is_for_rows = [&](const Expr& one) {
    return for_rows && std::ranges::none_of(columns, std::bind_front(depends_on, one));
  };
  std::ranges::stable_partition(reductions, is_for_rows);

  Nest nest{graph.fresh_axis(count_of(rows)), graph.fresh_axis(count_of(columns)), for_rows.has_value()};
  const auto placed = [&](const Expr& expr) {
    return fused(fused(with_arguments(expr, reductions), rows, nest.row), columns, nest.column);
  };
  std::tie(nest.body, nest.offset) = std::pair(placed(body), placed(offset));
  for (const Expr& reduction : reductions) {
    Exprs bound = bound_axes(reduction);
    std::ranges::stable_sort(bound, std::greater(), std::bind_front(step_in_memory, reduction));
    const Expr counter = graph.fresh_axis(count_of(bound));
    nest.reductions.push_back({fused(placed(reduction->operands[0]), bound, counter), counter, reduction->function,
                               reduction->dtype, is_for_rows(reduction)});
  }
  return nest;
}

KernelText loops_on_cpu(const Nest& nest, Tensor& result) {
  KernelText kernel("cpu_loops");
  KernelText::Parameters of_row{{"row", nest.row}};
  KernelText::Parameters of_element{{"column", nest.column}};
  kernel.define_store({of_row[0], of_element[0]}, result, nest.offset);
  const Size columns = extent_of(nest.column);
  std::array<std::string, 2> lists;  // of the reductions for rows, and for elements
  std::int64_t widest = columns.most();
  std::int64_t row_work = 0;
  std::int64_t element_work = 1;
  for (std::int64_t i = 0; const auto& [term, counter, combine, dtype, is_for_rows] : nest.reductions) {
    KernelText::Parameters with_k = of_row;
    if (!is_for_rows) with_k.emplace(with_k.begin() + 1, "k", counter);
    kernel.define_line(text("term{}", i), with_k, is_for_rows ? KernelText::Parameters{{"k", counter}} : of_element,
                       term);
    const std::string combiner = kernel.combiner(combine, dtype);
    lists.at(is_for_rows ? 0 : 1) += text("(term{}, {}, {}), ", i, combiner, kernel.number(extent_of(counter)));
    (is_for_rows ? row_work : element_work) += extent_of(counter).most();
    if (is_for_rows) widest = std::max(widest, extent_of(counter).most());
    (is_for_rows ? of_row : of_element).emplace_back(text("r{}", i), argument(i, dtype));
    ++i;
  }
  kernel.define_line("result", of_row, of_element, cast(nest.body, result.storage));

  const std::int64_t width = std::min(rounded(widest), cpu_width);
  const std::int64_t block_work = std::max(cpu_block_work / rounded(element_work), width);
  const Size span = nest.takes_whole_rows ? columns : block_work;
  const std::int64_t block_rows = ceil_div(block_work, std::min(span.most(), columns.most()) + row_work);
  kernel.add_cpu_grid(
      text("Loops({}, {})", kernel.numbers({extent_of(nest.row), columns, block_rows, span}), tiling({width})),
      text("[{}], [{}], result, store, T.{}", lists[0], lists[1], name_of(result.storage)));
  return kernel;
}

KernelText loops_on_gpu(const Nest& nest, Tensor& result) {
  KernelText kernel("gpu_loops");
  const Runs runs(nest.column);
  const KernelText::Parameters parameters{{"row", nest.row}, {"column", runs.run()}};
  kernel.define_run_store(parameters, runs, result, nest.offset);
  std::array<std::string, 2> lists;
  std::int64_t widest = extent_of(runs.run()).most();
  KernelText::Parameters known;
  for (std::int64_t i = 0; const auto& [term, counter, combine, dtype, is_for_rows] : nest.reductions) {
    const Runs term_runs = is_for_rows ? Runs(counter) : runs;
    const Expr& k = is_for_rows ? term_runs.run() : counter;
    kernel.define_run(text("term{}", i), {parameters[0], parameters[1], {"k", k}}, term_runs, known, term);
    const std::string combiner = kernel.combiner(combine, dtype);
    lists.at(is_for_rows ? 0 : 1) +=
        text("(term{}, {}, {}, {}), ", i, combiner, kernel.number(extent_of(k)), term_runs.width());
    if (is_for_rows) widest = std::max(widest, extent_of(k).most());
    known.emplace_back(text("r{}", i), argument(i, dtype));
    ++i;
  }
  kernel.define_run("result", parameters, runs, known, nest.body);

  const bool are_many = nest.takes_whole_rows && extent_of(nest.row).most() >= many_rows && widest >= 32;
  const std::int64_t lanes = std::min<std::int64_t>(rounded(widest) / (are_many ? 4 : 1), gpu_threads);
  const std::int64_t blocks = ceil_div(extent_of(nest.row).most(), gpu_threads / lanes) *
                              (nest.takes_whole_rows ? 1 : ceil_div(extent_of(runs.run()).most(), lanes));
  kernel.add_gpu_grid(text("Loops({}, ({}), {})", kernel.numbers(extents_of({nest.row, runs.run()})),
                           tiling({gpu_threads / lanes, lanes}), spelled(nest.takes_whole_rows)),
                      text("[{}], [{}], {}, result, store", lists[0], lists[1], runs.width()), {blocks, gpu_threads});
  return kernel;
}

}  // namespace

std::int64_t step_in_memory(const Expr& expr, const Expr& axis) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (const Expr& one : find_all(expr, Kind::load)) {
    if (!one->is_constant && depends_on(one, axis)) least = std::min(least, stride_along(one->operands[0], axis));
  }
  return least;
}

bool runs_along_memory(const Expr& reduction, const Exprs& loops) {
  const Exprs bound = bound_axes(reduction);
  return count_of(bound).most() >= shortest_row &&
         (loops.empty() || std::ranges::any_of(bound, [&](const Expr& axis) {
            return step_in_memory(reduction, axis) < step_in_memory(reduction, loops.back());
          }));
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
  const bool on_cpu = settings.facts().target.family == Family::cpu;
  const Nest nest = nest_of(graph, group, on_cpu);
  return on_cpu ? loops_on_cpu(nest, *group.result) : loops_on_gpu(nest, *group.result);
}

}  // namespace bitlathe::graph
