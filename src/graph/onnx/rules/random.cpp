// Each run draws one number on the host. That and the node make the key of a counter-based generator.
#include <numbers>

#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

std::vector<Node> with_random_input(Node node) {
  node.inputs.emplace_back(random_input);
  return {std::move(node)};
}

// Strictly between 0 and 1. A node with a seed gives the same runs in each process.
Expr uniform(const Operator& op, const Expr& counter) {
  const bool has_seed = op.find("seed") != nullptr;
  const auto own =
      static_cast<std::int64_t>(key_of(has_seed ? text("{}", op.real("seed", 0)) : op.node.outputs[0]).first);
  const Expr key = call(Function::bit_xor, (*op.inputs.back())({whole(has_seed ? 0 : 1)}), whole(own));
  return (real(call(Function::shift_right, call(Function::random, key, counter), whole(9))) + 0.5) * 0x1p-23;
}

Expr drawn_uniform(const Operator& op, const Expr& position) {
  return uniform(op, position) * (op.real("high", 1) - op.real("low", 0)) + op.real("low", 0);
}

// By Box and Muller's transform.
Expr drawn_normal(const Operator& op, const Expr& position) {
  const Expr radius = sqrt_of(absolute(log_of(uniform(op, position * 2)) * 2));
  return radius * call(Function::cos, uniform(op, position * 2 + 1) * (2 * std::numbers::pi)) * op.real("scale", 1) +
         op.real("mean", 0);
}

DType wanted_type(const Operator& op, DType otherwise) {
  return op.find("dtype") != nullptr ? type_numbered(op.integer("dtype")).dtype : otherwise;
}

Rule random_rule(std::string_view type, std::string_view attributes, Expr (*draw)(const Operator&, const Expr&)) {
  const auto import = [=](Operator& op) -> Results {
    const bool is_like = type.ends_with("Like");
    const Sizes shape = is_like ? op[0].shape : sizes_of(op.integers("shape", {}));
    return op.graph.compute(wanted_type(op, is_like ? op[0].dtype : DType::float32), shape,
                            [&](const Exprs& at) { return draw(op, flat(at, shape)); });
  };
  return {type, attributes, import, with_random_input};
}

Results bernoulli(Operator& op) {
  return op.graph.compute(wanted_type(op, op[0].dtype), op[0].shape,
                          [&](const Exprs& at) { return less(uniform(op, flat(at, op[0].shape)), real(op[0](at))); });
}

// The largest of the logits, each with Gumbel's noise.
Results multinomial(Operator& op) {
  op.need_rank(0, 2);
  const Sizes shape = spliced(op[0].shape, 1, 1, {op.integer("sample_size", 1)});
  Tensor& noisy = op.graph.compute(DType::float32, shape, [&](const Exprs& at) {
    return real(op[0]({at[0], at[2]})) - log_of(negated(log_of_one_plus(uniform(op, flat(at, shape)) - 1)));
  });
  return converted(op.graph, op.apply("ArgMax", {&noisy}, {{"axis", 2}, {"keepdims", 0}}),
                   wanted_type(op, DType::int32));
}

}  // namespace

std::vector<Rule> random_rules() {
  return {
      random_rule("RandomUniform", "dtype high low seed shape", drawn_uniform),
      random_rule("RandomUniformLike", "dtype high low seed", drawn_uniform),
      random_rule("RandomNormal", "dtype mean scale seed shape", drawn_normal),
      random_rule("RandomNormalLike", "dtype mean scale seed", drawn_normal),
      {"Bernoulli", "dtype seed", bernoulli, with_random_input},
      {"Multinomial", "dtype sample_size seed", multinomial, with_random_input},
  };
}

}  // namespace bitlathe::graph::onnx
