#include <algorithm>
#include <numeric>

#include "graph/emit/runs.hpp"
#include "graph/passes/passes.hpp"
#include "graph/passes/winograd.hpp"

namespace bitlathe::graph {
namespace {

void read_from_copy(Graph& graph, Tensor& y, const Padded& x, const Expr& weight, const Exprs& k,
                    std::vector<int> order = {}) {
  const Expr element = x.element(axes_of(x.shape), number(0, DType::float32));
  Tensor& copy = graph.add({.dtype = x.source->dtype,
                            .shape = x.shape,
                            .body = element,
                            .operators = y.operators,
                            .is_stored = true,
                            .order = std::move(order)});
  y.body = make({Kind::reduce, DType::float32, Exprs{copy(x.index) * weight} + k, y.body->numbers});
}

// Gives an axis of K more positions, whose weights are 0.
void widen(Graph& graph, Product& product, Padded& x, const Expr& axis, std::int64_t multiple) {
  const Expr wide = graph.fresh_axis(divided_up(extent_of(axis), multiple) * multiple);
  const Expr weight = substitute(product.b, {axis}, {clamped(wide, extent_of(axis))});
  product.b = select(inside(wide, extent_of(axis)), weight, number(0, DType::float32));
  std::ranges::replace_if(product.k, std::bind_front(same, axis), wide);
  for (std::size_t i = 0; i < x.index.size(); ++i) {
    if (!depends_on(x.index[i], axis)) continue;
    x.index[i] = substitute(x.index[i], {axis}, {wide});
    x.shape[i] = divided_up(x.index[i]->high + 1, multiple) * multiple;
  }
}

// The channels go innermost and fill a run. An image's fill half of one, if its windows start at even columns.
void align_runs(Graph& graph, Tensor& y, Product product, Padded x) {
  const auto channels = std::ranges::find_first_of(x.index, product.k, same);
  if (channels == x.index.end() || channels + 1 == x.index.end() || product.rows.empty()) return;
  std::vector<int> order(x.index.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + (channels - x.index.begin()), order.begin() + (channels - x.index.begin()) + 1,
              order.end());
  const Expr tap = product.k.back();
  const bool takes_pairs = extent_of(*channels) <= Runs::usual_width / 2 && depends_on(x.index.back(), tap) &&
                           known_integer(remainder(x.index.back() - tap, 2)) == 0;
  widen(graph, product, x, Expr(*channels), Runs::usual_width / (takes_pairs ? 2 : 1));
  if (takes_pairs) widen(graph, product, x, tap, 2);
  read_from_copy(graph, y, x, product.b, product.k, order);
}

// For a convolution whose filters are in groups, or that has only one. Neither is a plain product.
void pad_input(Graph& graph, Tensor& y) {
  const Exprs& factors = y.body->operands[0]->operands;
  const auto [load, guard] = unguarded(factors[0]);
  const std::optional<Padded> x = as_padded(load, guard);
  if (x && !known_number(guard)) read_from_copy(graph, y, *x, factors[1], bound_axes(y.body));
}

bool has_one_filter(const Expr& sum) {
  if (sum->dtype != DType::float32 || !is_sum_of_products(sum)) return false;
  const Expr& weight = sum->operands[0]->operands[1];
  return weight->is_constant && std::ranges::find_first_of(weight->axes, sum->axes) == weight->axes.end();
}

void prepare_convolution(Graph& graph, Tensor& y, const Settings& settings) {
  if (!y.body || y.body->kind != Kind::reduce || y.is_constant) return;
  const Group group = classify(graph, y, y.body);
  if (group.product && has_codes(*group.product)) return;
  if (!group.product || !group.product->batch.empty()) {
    if (settings.is_for_cpu() && (group.product ? group.product->b->is_constant : has_one_filter(y.body)))
      pad_input(graph, y);
    return;
  }
  const Product& product = *group.product;
  const auto [load, guard] = unguarded(product.a);
  const std::optional<Padded> x = as_padded(load, guard);
  if (!x || !product.b->is_constant || !are_fixed(extents_of(product.columns + product.k)) ||
      !std::ranges::equal(product.k, bound_axes(y.body), same) || group.loops.size() != y.body->axes.size())
    return;
  const bool reads_input = x->source->role == Tensor::Role::input && product.k.size() > 1;
  const bool is_wide = operand_type(product, settings) == DType::float32;
  if (!settings.is_for_cpu()) {
    if (reads_input && !is_wide) align_runs(graph, y, product, *x);
    return;
  }
  const bool may_transform = is_wide && find_all(product.b, Kind::dequantize).empty();
  if (const Expr element = may_transform ? by_winograd(graph, y, product, *x) : nullptr) {
    y.body = element;
  } else if (!known_number(guard) || reads_input) {
    read_from_copy(graph, y, *x, product.b, product.k);
  }
}

}  // namespace

void prepare_convolutions(Graph& graph, const Settings& settings) {
  for (Tensor* tensor : std::exchange(graph.tensors, {})) {
    prepare_convolution(graph, *tensor, settings);
    graph.tensors.push_back(tensor);
  }
}

}  // namespace bitlathe::graph
