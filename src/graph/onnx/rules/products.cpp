#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

// Unlike einsum, these do not broadcast along K.
void check_depth(const Operator& op, int a_axis, int b_axis) {
  if (std::min(a_axis, b_axis) < 0 || op[0].shape[a_axis] != op[1].shape[b_axis])
    throw value_error("{} cannot be multiplied by {}", bracketed(op[0].shape), bracketed(op[1].shape));
}

Results matmul(Operator& op) {
  const auto [has_rows, has_columns] = std::pair(op[0].rank() > 1, op[1].rank() > 1);
  check_depth(op, op[0].rank() - 1, op[1].rank() - (has_columns ? 2 : 1));
  const std::string equation = text("{},{}->...{}{}", has_rows ? "...ik" : "k", has_columns ? "...kj" : "k",
                                    has_rows ? "i" : "", has_columns ? "j" : "");
  return einsum(op.graph, equation, {&op[0], &op[1]});
}

Results gemm(Operator& op) {
  const int rank = op[0].rank();
  const auto [flips_a, flips_b] = std::pair(op.integer("transA", 0) != 0 && rank > 1, op.integer("transB", 0) != 0);
  check_depth(op, rank - (flips_a ? 2 : 1), op[1].rank() != 2 ? -1 : flips_b ? 1 : 0);
  const std::string equation = text("...k{0},{1}->...{0}j", flips_a ? "i" : "", flips_b ? "jk" : "kj");
  std::vector<Tensor*> terms{&einsum(op.graph, equation, {&op[0], &op[1]})};
  if (op.has(2) && op.real("beta", 1) != 0) terms.push_back(&op[2]);
  if (broadcast_shape(terms[0]->shape, terms.back()->shape) != terms[0]->shape)
    throw value_error("{} cannot be added to {}", bracketed(op[2].shape), bracketed(terms[0]->shape));
  return op.graph.map(op[0].dtype, terms, [&](const Exprs& x) {
    const auto times = [&](const Expr& value, double factor) {
      return is_float(value->dtype) || factor == 1 ? value * factor
                                                   : cast(cast(value, DType::float64) * factor, value->dtype);
    };
    const Expr scaled = times(x[0], op.real("alpha", 1));
    return x.size() > 1 ? scaled + times(x[1], op.real("beta", 1)) : scaled;
  });
}

Results grouped_matmul(Operator& op) {
  op.need_rank(0, 2);
  op.need_rank(1, 3);
  op.need_rank(2, 2);
  const bool flips = op.flag("transB");
  const Sizes shape{op[0].shape[0], op[2].shape[1], op[1].shape[flips ? 1 : 2]};
  check_depth(op, 1, flips ? 2 : 1);
  op.need_shape(2, {shape[0], shape[1]});
  if (op.has(3)) op.need_shape(3, {op[1].shape[0], shape[2]});
  op.check_indices(2, {op[1].shape[0]});
  const auto group = [&](const Exprs& at) { return checked(op[2]({at[0], at[1]}), op[1].shape[0]); };
  Tensor& sums =
      op.graph.reduce(Function::add, op[0].dtype, shape, {op[0].shape[1]}, [&](const Exprs& at, const Exprs& k) {
        return op[0]({at[0], k[0]}) * op[1](flips ? Exprs{group(at), at[2], k[0]} : Exprs{group(at), k[0], at[2]});
      });
  if (!op.has(3)) return sums;
  return op.graph.compute(sums.dtype, shape, [&](const Exprs& at) { return sums(at) + op[3]({group(at), at[2]}); });
}

}  // namespace

std::vector<Rule> product_rules() {
  return {
      {"MatMul", "", matmul},
      {"Gemm", "alpha beta transA transB", gemm},
      {"GroupedMatMul", "transB", grouped_matmul},
      {"Einsum", "equation",
       [](Operator& op) -> Results { return einsum(op.graph, op.word("equation", ""), op.all_inputs()); }},
  };
}

}  // namespace bitlathe::graph::onnx
