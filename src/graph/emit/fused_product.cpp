#include "graph/emit/fused_product.hpp"

#include <algorithm>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/emit/kernels.hpp"

namespace bitlathe::graph {
namespace {

Expr at_position(const Product& p, const Expr& expr, const Exprs& position) {
  return substitute(expr, p.batch + p.rows + p.columns + p.k,
                    digits(position[0], extents_of(p.batch)) + digits(position[1], extents_of(p.rows)) +
                        digits(position[2], extents_of(p.columns)) + digits(position[3], extents_of(p.k)));
}

}  // namespace

FusedProduct::FusedProduct(Graph& given_graph, Product product, const Settings& settings)
    : graph(&given_graph), parts(std::move(product)), dtype(operand_type(parts, settings)) {
  std::ranges::stable_sort(parts.k, std::greater(), std::bind_front(step_in_memory, flattened(parts.a)));
}

Expr FusedProduct::placed(const Expr& expr) const {
  return at_position(parts, flattened(expr), {batch, row, column, k});
}

KernelText::Parameters FusedProduct::element(const KernelText::Parameters& more) const {
  KernelText::Parameters parameters{{"b", batch}, {"i", row}, {"j", column}};
  parameters.insert(parameters.end(), more.begin(), more.end());
  return parameters;
}

Tensor& FusedProduct::packed(const Size& inner, std::int64_t length, std::int64_t width, std::int64_t depth) const {
  const Size columns = extent_of(column);
  const Sizes shape{extent_of(batch), divided_up(columns, width), extent_of(k) / inner, length, width, depth};
  Tensor& panels = graph->compute(dtype, shape, [&](const Exprs& index) {
    const Expr j = clamped(index[1] * whole(width), std::max<Size>(columns - width, 0) + 1) + index[4];
    const Expr step = index[3] * whole(depth) + index[5];
    const Expr value = at_position(
        parts, parts.b, {index[0], row, clamped(j, columns), index[2] * whole(inner) + clamped(step, inner)});
    return select(inside(j, columns) & inside(step, inner), value, number(0, value->dtype));
  });
  std::tie(panels.order, panels.strides, panels.storage) =
      std::tuple(std::vector{0, 1, 2, 3, 4, 5}, dense_strides(shape), dtype);
  return panels;
}

std::string define_weights(KernelText& kernel, const FusedProduct& first, const Chain& chain) {
  const auto number = [](std::int64_t position) { return argument(position, DType::float32); };
  kernel.define("score", first.element({{"total", number(0)}}), first.placed(chain.score));
  if (!chain.normalized) return "score, None, ";
  kernel.define(
      "normalized",
      {{"b", first.batch}, {"i", first.row}, {"total", number(0)}, {"peak", number(1)}, {"weights", number(2)}},
      first.placed(chain.normalized));
  return "score, normalized, ";
}

}  // namespace bitlathe::graph
