#include "graph/group.hpp"

#include <algorithm>

namespace bitlathe::graph {
namespace {

// Returns whether there was an axis to split.
bool split_an_axis(Graph& graph, Group& group, Product& product) {
  for (const Expr& operand : {product.a, product.b}) {
    for (const Expr& division : operand->is_constant ? Exprs{} : find_all(operand, Kind::quotient)) {
      const Expr old = division->operands[0];
      const Size low = division->numbers[0];
      if (old->kind != Kind::axis || !surely_divides(low, extent_of(old))) continue;
      const Exprs halves{graph.fresh_axis(extent_of(old) / low), graph.fresh_axis(low)};
      const Exprs value{flat(halves, extents_of(halves))};
      for (Exprs* axes : {&group.loops, &product.k}) {
        const auto found = std::ranges::find_if(*axes, [&](const Expr& one) { return same(one, old); });
        if (found != axes->end()) axes->insert(axes->erase(found), halves.begin(), halves.end());
      }
      for (Expr* expr : {&group.body, &product.a, &product.b}) *expr = substitute(*expr, {old}, value);
      for (Expr& position : group.index) position = substitute(position, {old}, value);
      return true;
    }
  }
  return false;
}

}  // namespace

Expr argument(std::int64_t position, DType dtype) {
  return make({.kind = Kind::argument, .dtype = dtype, .numbers = {position}, .is_constant = false});
}

Expr with_arguments(const Expr& root, const Exprs& reductions, std::int64_t first) {
  return rewrite(root, [&](const Expr& expr) -> Expr {
    const auto found = std::ranges::find_if(reductions, std::bind_front(same, expr));
    return found != reductions.end() ? argument(first + (found - reductions.begin()), expr->dtype) : nullptr;
  });
}

bool may_pack(const Product& product) {
  return are_fixed(extents_of(product.batch + product.columns + product.k)) && product.b->is_constant &&
         find_all(product.b, Kind::dequantize).empty();
}

std::optional<Quantized> as_quantized(const Expr& code) {
  if (!code || code->kind != Kind::cast || (code->dtype != DType::uint8 && code->dtype != DType::int8))
    return std::nullopt;
  const Expr& level = code->operands[0];
  const bool has_zero = applies(level, Function::add);
  const Expr& rounded = has_zero ? level->operands[0] : level;
  const std::optional<double> zero = has_zero ? known_number(level->operands[1]) : 0;
  if (!applies(rounded, Function::round) || !zero || known_number(number(*zero, code->dtype)) != zero)
    return std::nullopt;
  return Quantized{rounded->operands[0], static_cast<int>(*zero)};
}

bool is_sum_of_products(const Expr& reduction) {
  const Expr& term = reduction->operands[0];
  const bool of_codes = reduction->dtype == DType::int32 && reduction->first() == static_cast<int>(DType::int8);
  return reduction->function == Function::add && (reduction->dtype == DType::float32 || of_codes) &&
         applies(term, Function::multiply) && std::ranges::all_of(term->operands, is_view);
}

Group classify(Graph& graph, Tensor& result, const Expr& body) {
  Group plain{&result, axes_of(result.shape), {}, body};
  std::ranges::copy_if(plain.index, std::back_inserter(plain.loops),
                       [](const Expr& one) { return one->kind == Kind::axis; });
  if (body->kind == Kind::scatter) {
    plain.index.assign(body->operands.begin() + 1, body->operands.end());
    plain.body = body->operands[0];
    if (body->first() != 0) plain.combine = body->function;
    return plain;
  }
  const Exprs reductions = find_all(body, Kind::reduce);
  if (reductions.size() != 1 || reductions[0]->axes.size() != plain.loops.size() || !is_sum_of_products(reductions[0]))
    return plain;

  const Expr& sum = reductions[0];
  Group group = plain;
  group.body = with_arguments(body, reductions);
  const Exprs& factors = sum->operands[0]->operands;
  Product product{factors[0], factors[1], static_cast<DType>(sum->first()), {}, {}, {}, bound_axes(sum)};
  while (split_an_axis(graph, group, product)) continue;
  for (const Expr& loop : group.loops)
    (!depends_on(product.a, loop)  ? product.columns
     : depends_on(product.b, loop) ? product.batch
                                   : product.rows)
        .push_back(loop);

  const auto is_fixed = [](const Expr& operand) {
    return operand->is_constant || (operand->kind == Kind::load && operand->tensor->role == Tensor::Role::weight);
  };
  if (is_fixed(product.a) != is_fixed(product.b)
          ? is_fixed(product.a)
          : !product.rows.empty() && same(product.rows.back(), group.loops.back())) {
    std::swap(product.a, product.b);
    std::swap(product.rows, product.columns);
  }
  // Otherwise no element is used twice, as in a depthwise convolution, and plain loops do as well.
  const bool is_wide = product.batch.empty() || count_of(product.columns).most() >= 16;
  if (product.columns.empty() || (product.rows.empty() && !(is_fixed(product.b) && is_wide))) return plain;
  group.product = std::move(product);
  return group;
}

Expr fused(const Expr& expr, const Exprs& axes, const Expr& counter) {
  return substitute(expr, axes, digits(counter, extents_of(axes)));
}

std::optional<Exprs> row_axes(const Exprs& loops, const Exprs& reductions) {
  const auto is_for_rows = [&](const Expr& reduction) { return reduction->axes.size() < loops.size(); };
  Exprs rows;
  std::ranges::copy_if(loops, std::back_inserter(rows), [&](const Expr& loop) {
    return std::ranges::any_of(reductions, [&](const Expr& one) { return is_for_rows(one) && depends_on(one, loop); });
  });
  return rows.size() < loops.size() && std::ranges::any_of(reductions, is_for_rows) ? std::optional(rows)
                                                                                    : std::nullopt;
}

}  // namespace bitlathe::graph
