// Reductions, and the normalizations that are made of them.
#include <algorithm>

#include "base/types/array_view.hpp"
#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

using Axes = std::vector<bool>;

Axes axes_from(int first, int rank) {
  Axes axes(rank);
  std::fill(axes.begin() + std::min(first, rank), axes.end(), true);
  return axes;
}

// The axes stay, with one element. `element` gets an index of `shape`.
Tensor& reduced(Graph& graph, Function combine, DType dtype, const Shape& shape, const Axes& axes,
                const Element& element) {
  Shape kept = shape;
  Shape inner(shape.size(), 1);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (axes[i]) std::swap(kept[i], inner[i]);
  }
  return graph.reduce(combine, dtype, kept, inner, [&](Exprs index, const Exprs& bound) {
    for (std::size_t i = 0; i < index.size(); ++i) index[i] = index[i] + bound[i];
    return element(index);
  });
}

// Sums of 16-bit floats may not fit one, and are kept in float32.
Tensor& reduced(Graph& graph, Function combine, Tensor& x, const Axes& axes) {
  return reduced(graph, combine, value_type(x.dtype), x.shape, axes, [&](const Exprs& index) { return x(index); });
}

Tensor& mean(Graph& graph, Tensor& x, const Axes& axes) {
  Tensor& sum = reduced(graph, Function::add, x, axes);
  return graph.map(sum.dtype, {&sum}, [&](const Exprs& total) {
    const std::int64_t count = x.count() / sum.count();
    return cast(total[0], is_float(x.dtype) ? sum.dtype : DType::float64) / static_cast<double>(count);
  });
}

Tensor& squared(Graph& graph, Tensor& x) {
  return graph.map(value_type(x.dtype), {&x}, [](const Exprs& one) { return one[0] * one[0]; });
}

Tensor& difference(Graph& graph, Tensor& a, Tensor& b) {
  return graph.map(value_type(a.dtype), {&a, &b}, [](const Exprs& x) { return x[0] - x[1]; });
}

Tensor& finished(Operator& op, Tensor& result, DType dtype, const Axes& axes) {
  Shape shape;
  for (int i = 0; i < result.rank(); ++i) {
    if (!axes[i] || op.integer("keepdims", 1) != 0) shape.push_back(result.shape[i]);
  }
  return op.graph.map(dtype, {&op.graph.reshape(result, shape)}, [](const Exprs& x) { return x[0]; });
}

using Reduction = std::function<Tensor&(Graph&, Tensor&, const Axes&)>;

Reduction by(Function combine) {
  return [=](Graph& graph, Tensor& x, const Axes& axes) -> Tensor& { return reduced(graph, combine, x, axes); };
}

Tensor& length(Graph& graph, Tensor& x, const Axes& axes) {
  Tensor& sum = reduced(graph, Function::add, squared(graph, x), axes);
  return graph.map(sum.dtype, {&sum}, [](const Exprs& total) { return call(Function::sqrt, total[0]); });
}

Rule reduction(std::string_view type, const Reduction& reduce) {
  return {type, "axes keepdims noop_with_empty_axes", [=](Operator& op) -> Results {
            const Shape given = op.either("axes", 1).value_or(Shape{});
            const bool takes_all = given.empty() && op.integer("noop_with_empty_axes", 0) == 0;
            const Axes axes = takes_all ? axes_from(0, op[0].rank()) : axes_among(op[0].rank(), given);
            return finished(op, reduce(op.graph, op[0], axes), op[0].dtype, axes);
          }};
}

Rule global_pool(std::string_view type, const Reduction& reduce) {
  return {type, "", [=](Operator& op) -> Results {
            const Axes axes = axes_from(2, op[0].rank());
            return finished(op, reduce(op.graph, op[0], axes), op[0].dtype, axes);
          }};
}

Rule position_of(std::string_view type, Function combine) {
  return {type, "axis keepdims select_last_index", [=](Operator& op) -> Results {
            const int axis = op.axis(0);
            if (op[0].shape[axis] == 0) throw value_error("axis {} is empty", axis);
            const Axes axes = axes_among(op[0].rank(), {axis});
            Tensor& best = reduced(op.graph, combine, op[0], axes);
            const Function pick = op.integer("select_last_index", 0) != 0 ? Function::maximum : Function::minimum;
            const auto candidate = [&](const Exprs& index) {
              const Expr x = op[0](index);
              const Expr is_best = call(Function::equal, x, broadcast_load(best, index));
              return select(call(Function::bit_or, is_best, call(Function::not_equal, x, x)), index[axis],
                            identity_of(pick, DType::int64));
            };
            return finished(op, reduced(op.graph, pick, DType::int64, op[0].shape, axes, candidate), DType::int64,
                            axes);
          }};
}

Rule softmax(std::string_view type, bool in_logs) {
  return {type, "axis", [=](Operator& op) -> Results {
            Graph& graph = op.graph;
            const int rank = op[0].rank();
            const Axes axes = op.opset < 13 ? axes_from(op.axis(1), rank) : axes_among(rank, {op.axis(-1)});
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
  Shape shape(op[0].rank() - 1, 1);
  shape[0] = op[0].shape[1];
  return op.graph.reshape(op[position], shape);
}

Results normalized(Operator& op, const Axes& axes, Tensor& scale, Tensor* shift) {
  Tensor& average = mean(op.graph, op[0], axes);
  Tensor& centered = difference(op.graph, op[0], average);
  Tensor& factor = inverse_root(op, mean(op.graph, squared(op.graph, centered), axes));
  return std::vector{&scaled(op, op[0].dtype, {&centered, &factor, &scale, shift}), &average, &factor};
}

Results layer_norm(Operator& op) {
  return normalized(op, axes_from(op.axis(-1), op[0].rank()), op[1], op.has(2) ? &op[2] : nullptr);
}

Results instance_norm(Operator& op) {
  return normalized(op, axes_from(2, op[0].rank()), for_channels(op, 1), &for_channels(op, 2));
}

Results rms_norm(Operator& op) {
  Tensor& power = mean(op.graph, squared(op.graph, op[0]), axes_from(op.axis(-1), op[0].rank()));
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

// Each element sums for itself, which suits the short axes that models count positions along.
Results running_sum(Operator& op) {
  const Shape given = op.integers(1);
  if (given.size() != 1) throw value_error("it takes one axis");
  const int axis = axis_among(op[0].rank(), given[0]);
  const std::int64_t extent = op[0].shape[axis];
  return op.graph.reduce(Function::add, op[0].dtype, op[0].shape, {extent}, [&](Exprs index, const Exprs& other) {
    const Expr behind = (std::exchange(index[axis], other[0]) - other[0]) * (op.integer("reverse", 0) != 0 ? -1 : 1);
    return select(inside(behind - (op.integer("exclusive", 0) != 0 ? 1 : 0), extent), op[0](index),
                  number(0, value_type(op[0].dtype)));
  });
}

}  // namespace

std::vector<Rule> reduction_rules() {
  return {
      reduction("ReduceSum", by(Function::add)),
      reduction("ReduceProd", by(Function::multiply)),
      reduction("ReduceMax", by(Function::maximum)),
      reduction("ReduceMin", by(Function::minimum)),
      reduction("ReduceMean", mean),
      reduction("ReduceL2", length),
      global_pool("GlobalAveragePool", mean),
      global_pool("GlobalMaxPool", by(Function::maximum)),
      position_of("ArgMax", Function::maximum),
      position_of("ArgMin", Function::minimum),
      softmax("Softmax", false),
      softmax("LogSoftmax", true),
      {"LayerNormalization", "axis epsilon stash_type=1", layer_norm},
      {"RMSNormalization", "axis epsilon stash_type=1", rms_norm},
      {"InstanceNormalization", "epsilon", instance_norm},
      {"BatchNormalization", "epsilon momentum spatial=1 training_mode=0", batch_norm},
      {"LRN", "alpha beta bias size", response_norm},
      {"CumSum", "exclusive reverse", running_sum},
  };
}

}  // namespace bitlathe::graph::onnx
