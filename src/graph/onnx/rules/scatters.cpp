// The operators that change some of a tensor's elements.
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

std::optional<Function> combination_of(const Operator& op) {
  static const std::map<std::string, Function> functions{
      {"add", Function::add}, {"mul", Function::multiply}, {"max", Function::maximum}, {"min", Function::minimum}};
  const auto found = functions.find(op.word("reduction", "none"));
  return found != functions.end() ? std::optional(found->second) : std::nullopt;
}

Results scatter_elements(Operator& op) {
  const int axis = op.axis(0);
  op.need_rank(1, op[0].rank());
  op.need_shape(2, op[1].shape);
  for (int i = 0; i < op[0].rank(); ++i) {
    if (i != axis && op[1].shape[i] > op[0].shape[i])
      throw value_error("indices of shape {} do not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  }
  op.check_indices(1, {op[0].shape[axis]});
  const auto destination = [&](const Exprs& at) { return with_item(at, axis, checked(op[1](at), op[0].shape[axis])); };
  return op.graph.scatter(op[0], op[2], destination, combination_of(op));
}

Results scatter_slices(Operator& op) {
  const int outer = op[1].rank() - 1;
  if (outer < 0 || op[1].shape.back() > op[0].rank() || op[1].shape.back() < 1)
    throw value_error("indices of shape {} do not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  const std::int64_t named = op[1].shape.back().pinned();
  op.need_shape(2, spliced(op[0].shape, 0, named, spliced(op[1].shape, outer, outer + 1)));
  op.check_indices(1, spliced(op[0].shape, named, op[0].rank()));
  const auto destination = [&](const Exprs& at) {
    Exprs picked;
    for (int i = 0; i < named; ++i)
      picked.push_back(checked(op[1](spliced(at, outer, std::ssize(at), {whole(i)})), op[0].shape[i]));
    return spliced(at, 0, outer, picked);
  };
  return op.graph.scatter(op[0], op[2], destination, combination_of(op));
}

Results scatter_run(Operator& op) {
  const int axis = op.axis(-2);
  const Size extent = op[0].shape[axis];
  op.need_rank(1, op[0].rank());
  const Size count = op[1].shape[axis];
  if (axis == 0 || count > extent)
    throw value_error("{} cannot go into {}", bracketed(op[1].shape), bracketed(op[0].shape));
  op.need_shape(1, with_item(op[0].shape, axis, count));
  if (op.has(2)) op.need_shape(2, {op[0].shape[0]});
  Tensor& positions = op.graph.compute(DType::int64, {op[0].shape[0], count}, [&](const Exprs& at) {
    const Expr position = op.has(2) ? wide(op[2]({at[0]})) + at[1] : at[1];
    return op.word("mode", "linear") == "circular" ? call(Function::modulo, position, whole(extent))
                                                   : select(less(position, 0), whole(extent), position);
  });
  op.graph.check_indices(positions, {extent}, op.node.name);
  const auto destination = [&](const Exprs& at) {
    return with_item(at, axis, checked(positions({at[0], at[axis]}), extent));
  };
  return op.graph.scatter(op[0], op[1], destination, std::nullopt);
}

}  // namespace

std::vector<Rule> scatter_rules() {
  return {
      {"Scatter", "axis", scatter_elements},
      {"ScatterElements", "axis reduction=none|add|mul|max|min", scatter_elements},
      {"ScatterND", "reduction=none|add|mul|max|min", scatter_slices},
      {"TensorScatter", "axis mode=linear|circular", scatter_run},
  };
}

}  // namespace bitlathe::graph::onnx
