#include "graph/onnx/operator.hpp"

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

}  // namespace

std::vector<Rule> product_rules() {
  return {
      {"MatMul", "", matmul},
      {"Gemm", "alpha beta transA transB", gemm},
      {"Einsum", "equation",
       [](Operator& op) -> Results { return einsum(op.graph, op.word("equation", ""), op.all_inputs()); }},
  };
}

}  // namespace bitlathe::graph::onnx
