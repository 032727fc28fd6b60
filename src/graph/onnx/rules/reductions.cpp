#include <algorithm>

#include "base/types/array_view.hpp"
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

Tensor& finished(Operator& op, Tensor& result, DType dtype, const Axes& axes) {
  Sizes shape;
  for (int i = 0; i < result.rank(); ++i) {
    if (!axes[i] || op.integer("keepdims", 1) != 0) shape.push_back(result.shape[i]);
  }
  return op.graph.map(dtype, {&op.graph.reshape(result, shape)}, [](const Exprs& x) { return x[0]; });
}

using Reduction = std::function<Tensor&(Graph&, Tensor&, const Axes&)>;

Reduction by(Function combine) {
  return [=](Graph& graph, Tensor& x, const Axes& axes) -> Tensor& { return reduced(graph, combine, x, axes); };
}

using OfElement = std::function<Expr(const Expr&)>;

// A function of the sum of another.
Reduction sum_between(const OfElement& before, const OfElement& after) {
  return [=](Graph& graph, Tensor& x, const Axes& axes) -> Tensor& {
    return mapped(graph, reduced(graph, Function::add, mapped(graph, x, before), axes), after);
  };
}

Tensor& log_sum_exp(Graph& graph, Tensor& x, const Axes& axes) {
  Tensor& shift = mapped(graph, reduced(graph, Function::maximum, x, axes),
                         [](const Expr& peak) { return select(less(absolute(peak), infinity), peak, like(peak, 0)); });
  Tensor& terms = graph.map(shift.dtype, {&x, &shift}, [](const Exprs& given) { return exp_of(given[0] - given[1]); });
  return graph.map(shift.dtype, {&reduced(graph, Function::add, terms, axes), &shift},
                   [](const Exprs& given) { return log_of(given[0]) + given[1]; });
}

Results global_norm(Operator& op) {
  const Expr p = real(static_cast<double>(op.integer("p", 2)));
  const Reduction norm = sum_between([&](const Expr& x) { return raised(absolute(x), p); },
                                     [&](const Expr& sum) { return raised(sum, inverse(p)); });
  const Axes axes = axes_from(2, op[0].rank());
  return finished(op, norm(op.graph, op[0], axes), op[0].dtype, axes);
}

Results hardmax(Operator& op) {
  const int axis = op.axis(op.node.opset < 13 ? 1 : -1);
  const Sizes rows = spliced(op[0].shape, axis, op[0].rank(), {count_of(spliced(op[0].shape, 0, axis))});
  Tensor& x = op.node.opset < 13 ? op.graph.reshape(op[0], rows) : op[0];
  Tensor& best = op.apply("ArgMax", {&x}, {{"axis", axis}});
  Tensor& marks =
      op.graph.compute(x.dtype, x.shape, [&](const Exprs& at) { return is_equal(broadcast_load(best, at), at[axis]); });
  return op.graph.reshape(marks, op[0].shape);
}

Rule reduction(std::string_view type, const Reduction& reduce) {
  return {type, "axes keepdims noop_with_empty_axes", [=](Operator& op) -> Results {
            const Shape given = pinned(op.either("axes", 1).value_or(Sizes{}));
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

}  // namespace

Axes axes_from(int first, int rank) {
  Axes axes(rank);
  std::fill(axes.begin() + std::min(first, rank), axes.end(), true);
  return axes;
}

Tensor& reduced(Graph& graph, Function combine, DType dtype, const Sizes& shape, const Axes& axes,
                const Element& element) {
  Sizes kept = shape;
  Sizes inner(shape.size(), 1);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (axes[i]) std::swap(kept[i], inner[i]);
  }
  return graph.reduce(combine, dtype, kept, inner, [&](Exprs index, const Exprs& bound) {
    for (std::size_t i = 0; i < index.size(); ++i) index[i] = index[i] + bound[i];
    return element(index);
  });
}

Tensor& reduced(Graph& graph, Function combine, Tensor& x, const Axes& axes) {
  return reduced(graph, combine, value_type(x.dtype), x.shape, axes, [&](const Exprs& index) { return x(index); });
}

Tensor& mean(Graph& graph, Tensor& x, const Axes& axes) {
  Tensor& sum = reduced(graph, Function::add, x, axes);
  return graph.map(sum.dtype, {&sum}, [&](const Exprs& total) {
    Size count = 1;
    for (int i = 0; i < x.rank(); ++i) count *= axes[i] ? x.shape[i] : 1;
    const DType dtype = is_float(x.dtype) ? sum.dtype : DType::float64;
    return cast(total[0], dtype) / cast(whole(count), dtype);
  });
}

std::vector<Rule> reduction_rules() {
  return {
      reduction("ReduceSum", by(Function::add)),
      reduction("ReduceProd", by(Function::multiply)),
      reduction("ReduceMax", by(Function::maximum)),
      reduction("ReduceMin", by(Function::minimum)),
      reduction("ReduceMean", mean),
      reduction("ReduceL1", sum_between(absolute, std::identity())),
      reduction("ReduceL2", sum_between(square, sqrt_of)),
      reduction("ReduceSumSquare", sum_between(square, std::identity())),
      reduction("ReduceLogSum", sum_between(std::identity(), log_of)),
      reduction("ReduceLogSumExp", log_sum_exp),
      {"GlobalLpPool", "p", global_norm},
      {"Hardmax", "axis", hardmax},
      global_pool("GlobalAveragePool", mean),
      global_pool("GlobalMaxPool", by(Function::maximum)),
      position_of("ArgMax", Function::maximum),
      position_of("ArgMin", Function::minimum),
  };
}

}  // namespace bitlathe::graph::onnx
