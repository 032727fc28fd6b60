#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

Tensor& negative_likelihood(Operator& op, Tensor& logs) {
  Graph& graph = op.graph;
  if (logs.rank() < 2) throw value_error("{} has no classes", bracketed(logs.shape));
  const Size classes = logs.shape[1];
  op.need_shape(1, spliced(logs.shape, 1, 2));
  if (op.has(2)) op.need_shape(2, {classes});
  const auto is_ignored = [&](const Exprs& at) {
    return op.find("ignore_index") != nullptr ? is_equal(wide(op[1](at)), whole(op.integer("ignore_index")))
                                              : truth(false);
  };
  const auto each = [&](DType dtype, const Element& element) -> Tensor& {
    return graph.compute(dtype, op[1].shape,
                         [&](const Exprs& at) { return select(is_ignored(at), number(0, dtype), element(at)); });
  };
  Tensor& targets = each(op[1].dtype, std::ref(op[1]));
  graph.check_indices(targets, {classes}, op.node.name);
  const DType dtype = value_type(logs.dtype);
  Tensor& weights = each(
      dtype, [&](const Exprs& at) { return op.has(2) ? op[2]({checked(targets(at), classes)}) : number(1, dtype); });
  Tensor* loss = &each(dtype, [&](const Exprs& at) {
    return negated(logs(spliced(at, 1, 1, {checked(targets(at), classes)}))) * weights(at);
  });
  const auto sum = [&](Tensor& x) {
    return &graph.reshape(reduced(graph, Function::add, x, axes_from(0, x.rank())), {});
  };
  const std::string reduction = op.word("reduction", "mean");
  if (reduction != "none") loss = sum(*loss);
  if (reduction == "mean") loss = &op.apply("Div", {loss, sum(weights)});
  return converted(graph, *loss, logs.dtype);
}

Results cross_entropy(Operator& op) {
  Tensor& logs = op.apply("LogSoftmax", {&op[0]}, {{"axis", 1}});
  return std::vector{&negative_likelihood(op, logs), &logs};
}

}  // namespace

std::vector<Rule> loss_rules() {
  constexpr std::string_view attributes = "ignore_index reduction=none|sum|mean";
  return {
      {"NegativeLogLikelihoodLoss", attributes, [](Operator& op) -> Results { return negative_likelihood(op, op[0]); }},
      {"SoftmaxCrossEntropyLoss", attributes, cross_entropy}};
}

}  // namespace bitlathe::graph::onnx
