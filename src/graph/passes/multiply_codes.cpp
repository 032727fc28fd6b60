// The sum of (a - za) sa (b - zb) sb is sa sb (sum(a b) - zb sum(a) - za (sum(b) - K zb)), in integers but for the
// scales.
#include <algorithm>

#include "base/types/array_view.hpp"
#include "graph/fold.hpp"
#include "graph/passes/padding.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

struct Codes {
  Expr code;  // these two are int32
  Expr zero;
  Expr scale;
};

// Whether they are bytes whose scale and zero point stay the same throughout a sum.
bool are_plain_codes(const Expr& operand, const Exprs& k) {
  const auto [value, guard] = unguarded(operand);
  if (value->kind != Kind::dequantize || value->first() != 8 || !as_padded(value->operands[0], guard)) return false;
  const Expr& zero = value->operands[1];
  const bool is_whole = zero->kind == Kind::cast
                            ? is_integer(zero->operands[0]->dtype)
                            : known_number(zero) == known_number(cast(zero, DType::int32)) && known_number(zero);
  return is_whole && (known_number(guard) || zero->axes.empty()) &&
         std::ranges::none_of(k, [&, value = value](const Expr& axis) {
           return depends_on(zero, axis) || depends_on(value->operands[2], axis);
         });
}

// The padded copy of an image changes its order, and so takes one element at a time. It is quantized before, in
// vectors.
void quantize_first(Tensor& codes) {
  if (!as_quantized(codes.body) || std::ranges::count(codes.sources(), Tensor::Role::input, &Tensor::role) == 0) return;
  codes.is_stored = true;
  codes.order = row_major(codes);
}

// Codes of the other sign are moved by 128, and so is their zero point, which also pads them.
Codes codes_of(Graph& graph, const Expr& operand, std::optional<DType> wanted) {
  const auto [value, guard] = unguarded(operand);
  const Expr& load = value->operands[0];
  const DType dtype = wanted.value_or(load->dtype);
  const double step = dtype == load->dtype ? 0 : dtype == DType::uint8 ? 128 : -128;
  const Expr zero = cast(value->operands[1], DType::int32);
  Codes codes{cast(load, DType::int32), zero + step, value->operands[2]};
  if (step == 0 && known_number(guard)) return codes;
  const Padded padded = *as_padded(load, guard);
  if (!known_number(guard)) quantize_first(*padded.source);
  Expr element = cast(cast(padded.element(axes_of(padded.shape), cast(zero, load->dtype)), DType::int32) + step, dtype);
  Tensor& copy = element->is_constant && are_fixed(padded.shape)
                     ? graph.compute(dtype, padded.shape, [&](const Exprs&) { return element; })
                     : graph.add({.dtype = dtype, .shape = padded.shape, .body = element, .is_stored = true});
  codes.code = cast(copy(padded.index), DType::int32);
  return codes;
}

// A tensor for the sum of a term that has the axes of `like`. It lacks those that the term does not need.
Expr sum_of(Graph& graph, const Tensor& like, const Expr& term, DType operands) {
  const Exprs axes = axes_of(like.shape);
  Sizes shape = like.shape;
  for (std::size_t i = 0; i < axes.size() && operands != DType::int8; ++i)
    shape[i] = depends_on(term, axes[i]) ? shape[i] : 1;
  Expr body = make({Kind::reduce, DType::int32, Exprs{term} + bound_axes(like.body), {static_cast<int>(operands)}});
  return broadcast_load(graph.compute(DType::int32, shape, [&](const Exprs&) { return body; }), axes);
}

// Even if it is a table.
bool is_zero(const Expr& zero) {
  if (!zero->is_constant) return false;
  const Exprs axes = find_all(zero, Kind::axis);
  const Sizes shape = extents_of(axes);
  const Array values = fold(substitute(zero, axes, axes_of(shape)), shape, DType::int32);
  return std::ranges::all_of(letters_in(values), std::logical_not());
}

void use_codes(Graph& graph, Tensor& tensor, const Target& target) {
  if (!tensor.body || tensor.body->kind != Kind::reduce || tensor.is_constant) return;
  const Expr term = tensor.body->operands[0];
  const Exprs k = bound_axes(tensor.body);
  if (tensor.body->function != Function::add || !applies(term, Function::multiply) ||
      !std::ranges::all_of(term->operands, [&](const Expr& operand) { return are_plain_codes(operand, k); }))
    return;
  const Expr probe = make({Kind::reduce, DType::int32, tensor.body->operands, {static_cast<int>(DType::int8)}});
  const std::optional<Product> product = classify(graph, tensor, probe).product;
  constexpr std::int64_t longest = 1 << 15;  // so that no sum overflows
  if (!product || (tensor.body->dtype != DType::int32 && count_of(k).most() > longest)) return;
  const bool is_swapped =
      unguarded(product->a).first->operands[0]->tensor != unguarded(term->operands[0]).first->operands[0]->tensor;
  const Codes a = codes_of(graph, term->operands[is_swapped ? 1 : 0], quad_codes(target));
  const Codes b = codes_of(graph, term->operands[is_swapped ? 0 : 1],
                           quad_codes(target) ? std::optional(DType::int8) : std::nullopt);
  Expr shares = number(0, DType::int32);
  if (!is_zero(a.zero))
    shares = a.zero * (sum_of(graph, tensor, b.code, DType::int32) - b.zero * cast(whole(count_of(k)), DType::int32));
  if (!is_zero(b.zero)) shares = shares + b.zero * sum_of(graph, tensor, a.code, DType::int32);
  graph.current_operator = std::exchange(tensor.operators, {});
  const Expr total = sum_of(graph, tensor, a.code * b.code, DType::int8) - shares;
  graph.current_operator.clear();
  tensor.body = tensor.body->dtype == DType::int32 ? total : cast(total, DType::float32) * (a.scale * b.scale);
}

}  // namespace

void multiply_codes(Graph& graph, const Settings& settings) {
  for (Tensor* tensor : std::exchange(graph.tensors, {})) {
    use_codes(graph, *tensor, settings.facts().target);
    graph.tensors.push_back(tensor);
  }
}

}  // namespace bitlathe::graph
