// A requantization is a few instructions if its scales are one table:
//
//   round((sum * (sa * sb[j]) + bias[j]) * inverse)    becomes    round(sum * scale[j] + shift[j])
#include <cmath>

#include "graph/passes/late_tensors.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t least_uses = 4;  // of each element of a table

// Null unless the value is made of integers, each times a constant. The factor is positive.
Expr scaled(const Expr& value, const Expr& factor) {
  const Exprs& operands = value->operands;
  if (value->is_constant) return value * factor;
  if (value->kind == Kind::dequantize && operands[2]->is_constant &&
      std::isfinite(known_number(operands[2] * factor).value_or(0)))
    return make({Kind::dequantize, value->dtype, {operands[0], operands[1], operands[2] * factor}, value->numbers});
  if (applies(value, Function::multiply) && operands[1]->is_constant && operands[0]->kind == Kind::cast &&
      operands[0]->operands[0]->dtype == DType::int32)
    return operands[0] * (operands[1] * factor);
  if (!applies(value, Function::add) && !applies(value, Function::maximum) && !applies(value, Function::minimum))
    return nullptr;
  const auto [first, second] = std::pair(scaled(operands[0], factor), scaled(operands[1], factor));
  return first && second ? call(value->function, first, second) : nullptr;
}

Expr with_scales_joined(const Expr& body) {
  return rewrite(body, [](const Expr& expr) -> Expr {
    const Expr steps = as_quantized(expr).value_or(Quantized{}).steps;
    if (!steps || !applies(steps, Function::multiply) || !(known_number(steps->operands[1]) > 0)) return nullptr;
    const Expr joined = scaled(with_scales_joined(steps->operands[0]), steps->operands[1]);
    return joined ? replaced(expr, steps, joined) : nullptr;
  });
}

}  // namespace

void fold_scales(Graph& graph, std::vector<Group>& groups) {
  for (Group& group : groups) {
    if (!(group.product && has_codes(*group.product)) && find_all(group.body, Kind::dequantize).empty()) continue;
    group.body = rewrite(with_scales_joined(group.body), [&](const Expr& expr) -> Expr {
      if (expr->kind == Kind::reduce || expr->kind == Kind::load) return expr;
      if (!expr->is_constant || expr->kind != Kind::apply || find_all(expr, Kind::load).empty()) return nullptr;
      const Exprs axes = find_all(expr, Kind::axis);
      const bool pays =
          are_fixed(extents_of(axes)) && count_of(axes).hint() * least_uses <= count_of(group.loops).most();
      return pays ? stored_before(*group.result, expr, axes, graph, groups) : nullptr;
    });
  }
}

}  // namespace bitlathe::graph
