#include <algorithm>

#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

Tensor& difference(Graph& graph, Tensor& a, Tensor& b) {
  return graph.map(value_type(a.dtype), {&a, &b}, [](const Exprs& x) { return x[0] - x[1]; });
}

Rule softmax(std::string_view type, bool in_logs) {
  return {type, "axis", [=](Operator& op) -> Results {
            Graph& graph = op.graph;
            const int rank = op[0].rank();
            const Axes axes = op.node.opset < 13 ? axes_from(op.axis(1), rank) : axes_among(rank, {op.axis(-1)});
            Tensor& shifted = difference(graph, op[0], reduced(graph, Function::maximum, op[0], axes));
            Tensor& weights =
                graph.map(shifted.dtype, {&shifted}, [](const Exprs& x) { return call(Function::exp, x[0]); });
            return graph.map(
                op[0].dtype, {in_logs ? &shifted : &weights, &reduced(graph, Function::add, weights, axes)},
                [&](const Exprs& x) {
                  return in_logs ? x[0] - call(Function::log, x[1]) : x[0] * (number(1, x[1]->dtype) / x[1]);
                });
          }};
}

Tensor& inverse_root(Operator& op, Tensor& variance) {
  return op.graph.map(DType::float32, {&variance}, [&](const Exprs& x) {
    return number(1, DType::float32) / call(Function::sqrt, x[0] + op.real("epsilon", 1e-5));
  });
}

// x * factor, and then the scale and the shift if they are given.
Tensor& scaled(Operator& op, DType dtype, std::vector<Tensor*> operands) {
  std::erase(operands, nullptr);
  Tensor& result = op.graph.map(
      dtype, operands, [](const Exprs& x) { return x.size() > 3 ? x[0] * x[1] * x[2] + x[3] : x[0] * x[1] * x[2]; });
  if (result.shape != op[0].shape) throw value_error("its scale or its bias is larger than {}", bracketed(op[0].shape));
  return result;
}

Tensor& for_channels(Operator& op, std::size_t position) {
  if (op[0].rank() < 2) throw value_error("{} has no channels", bracketed(op[0].shape));
  Sizes shape(op[0].rank() - 1, 1);
  shape[0] = op[0].shape[1];
  return op.graph.reshape(op[position], shape);
}

Results standard_norm(Operator& op, const Axes& axes, Tensor& scale, Tensor* shift) {
  Tensor& average = mean(op.graph, op[0], axes);
  Tensor& centered = difference(op.graph, op[0], average);
  Tensor& factor = inverse_root(op, mean(op.graph, mapped(op.graph, centered, square), axes));
  return std::vector{&scaled(op, op[0].dtype, {&centered, &factor, &scale, shift}), &average, &factor};
}

Results layer_norm(Operator& op) {
  return standard_norm(op, axes_from(op.axis(-1), op[0].rank()), op[1], op.has(2) ? &op[2] : nullptr);
}

Results instance_norm(Operator& op) {
  return standard_norm(op, axes_from(2, op[0].rank()), for_channels(op, 1), &for_channels(op, 2));
}

Results rms_norm(Operator& op) {
  Tensor& power = mean(op.graph, mapped(op.graph, op[0], square), axes_from(op.axis(-1), op[0].rank()));
  return scaled(op, op[1].dtype, {&op[0], &inverse_root(op, power), &op[1]});
}

// Constant statistics become one factor and one shift, and fusion may fold the factor into weights.
Results batch_norm(Operator& op) {
  Graph& graph = op.graph;
  Tensor& factor = graph.map(DType::float32, {&for_channels(op, 1), &inverse_root(op, for_channels(op, 4))},
                             [](const Exprs& x) { return x[0] * x[1]; });
  Tensor& shift = graph.map(DType::float32, {&for_channels(op, 2), &for_channels(op, 3), &factor},
                            [](const Exprs& x) { return x[0] - x[1] * x[2]; });
  return graph.map(op[0].dtype, {&op[0], &factor, &shift}, [](const Exprs& x) { return x[0] * x[1] + x[2]; });
}

Results response_norm(Operator& op) {
  const std::int64_t size = op.integer("size");
  if (op[0].rank() < 2 || size < 1) throw value_error("it needs channels, and a size of 1 or more");
  Tensor& sum =
      op.graph.reduce(Function::add, DType::float32, op[0].shape, {size}, [&](Exprs index, const Exprs& near) {
        const Expr channel = index[1] + near[0] - whole((size - 1) / 2);
        index[1] = clamped(channel, op[0].shape[1]);
        return select(inside(channel, op[0].shape[1]), op[0](index) * op[0](index), number(0, DType::float32));
      });
  return op.graph.map(op[0].dtype, {&op[0], &sum}, [&](const Exprs& x) {
    const Expr base = x[1] * (op.real("alpha", 1e-4) / static_cast<double>(size)) + op.real("bias", 1);
    return x[0] * call(Function::power, base, number(-op.real("beta", 0.75), DType::float32));
  });
}

// Before opset 21 the scale and the bias are a group's, and from then on a channel's.
Results group_norm(Operator& op) {
  Graph& graph = op.graph;
  const std::int64_t groups = op.integer("num_groups");
  if (op[0].rank() < 2 || groups < 1 || op[0].shape[1] % groups != 0)
    throw value_error("{} has no {} groups of channels", bracketed(op[0].shape), groups);
  const Size size = op[0].shape[1] / groups;
  Tensor& x = graph.reshape(op[0], spliced(op[0].shape, 1, 2, {groups, size}));
  const Sizes shape = spliced(Sizes(op[0].rank() - 2, 1), 0, 0, {groups, op.node.opset < 21 ? 1 : size});
  Tensor& result = op.apply("LayerNormalization", {&x, &graph.reshape(op[1], shape), &graph.reshape(op[2], shape)},
                            {{"axis", 2}, {"epsilon", op.real("epsilon", 1e-5)}});
  return graph.reshape(result, op[0].shape);
}

Results unit_norm(Operator& op) {
  const bool is_first = op.integer("p", 2) == 1;
  Tensor& sum = reduced(op.graph, Function::add, mapped(op.graph, op[0], is_first ? absolute : square),
                        axes_among(op[0].rank(), {op.axis(-1)}));
  return op.graph.map(op[0].dtype, {&op[0], &sum}, [&](const Exprs& x) {
    return select(is_equal(x[1], like(x[1], 0)), x[1], x[0] / (is_first ? x[1] : sqrt_of(x[1])));
  });
}

Results standardized(Operator& op) {
  const Axes axes = axes_among(op[0].rank(), op.integers("axes", {0, 2, 3}));
  Tensor& centered = difference(op.graph, op[0], mean(op.graph, op[0], axes));
  return op.graph.map(op[0].dtype, {&centered, &mean(op.graph, mapped(op.graph, centered, square), axes)},
                      [&](const Exprs& x) { return x[0] / (sqrt_of(x[1]) + op.real("epsilon", 1e-9)); });
}

}  // namespace

std::vector<Rule> normalization_rules() {
  return {
      softmax("Softmax", false),
      softmax("LogSoftmax", true),
      {"LayerNormalization", "axis epsilon stash_type=1", layer_norm},
      {"RMSNormalization", "axis epsilon stash_type=1", rms_norm},
      {"InstanceNormalization", "epsilon", instance_norm},
      {"BatchNormalization", "epsilon momentum spatial=1 training_mode=0", batch_norm},
      {"LRN", "alpha beta bias size", response_norm},
      {"GroupNormalization", "epsilon num_groups stash_type=1", group_norm},
      {"LpNormalization", "axis p=1|2", unit_norm},
      {"MeanVarianceNormalization", "axes epsilon", standardized},
      {"SimplifiedLayerNormalization", "axis epsilon stash_type=1", rms_norm},
  };
}

}  // namespace bitlathe::graph::onnx
