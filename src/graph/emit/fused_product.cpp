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

bool FusedProduct::may_pack() const {
  return are_fixed(extents_of({batch, column, k})) && parts.b->is_constant &&
         find_all(parts.b, Kind::dequantize).empty();
}

Tensor& FusedProduct::packed(std::int64_t length, std::int64_t width) const {
  const Size columns = extent_of(column);
  const Sizes shape{extent_of(batch), divided_up(columns, width), length, width};
  Tensor& panels = graph->compute(dtype, shape, [&](const Exprs& index) {
    const Expr j = index[1] * whole(width) + index[3];
    const Exprs position{index[0], row, clamped(j, columns), clamped(index[2], extent_of(k))};
    return select(inside(j, columns) & inside(index[2], extent_of(k)), at_position(parts, parts.b, position),
                  number(0, DType::float32));
  });
  std::tie(panels.order, panels.strides, panels.storage) =
      std::tuple(std::vector{0, 1, 2, 3}, dense_strides(shape), dtype);
  return panels;
}

std::string define_weights(KernelText& kernel, const FusedProduct& first, const Chain& chain) {
  KernelText::Parameters known{{"s", argument(0, DType::float32)}};
  kernel.define("score", first.element(known), first.placed(chain.score));
  std::string statistics;
  for (const auto& [combine, term] : chain.statistics) {
    const std::int64_t position = std::ssize(known);
    kernel.define(text("term{}", position), first.element(known), first.placed(term));
    statistics += text("(term{}, {}), ", position, kernel.combiner(combine, term->dtype));
    known.emplace_back(text("r{}", position), argument(position, term->dtype));
  }
  kernel.define("weight", first.element(known), first.placed(chain.weight));
  return text("score, [{}], weight, ", statistics);
}

}  // namespace bitlathe::graph
