// Running totals in linear time: within short blocks each position works for itself, and the blocks' totals are a
// shorter axis of the same kind.
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t block_length = 16;

// Reduces `count` elements for each of a shape. The function gives one, and whether it takes part.
using Candidate = std::function<std::pair<Expr, Expr>(const Exprs& index, const Expr& turn)>;

struct Monoid {
  std::function<Tensor&(const Sizes& shape, const Size& count, const Candidate&)> total;
  std::function<Expr(const Expr&, const Expr&)> combine;
};

Monoid monoid_of(Graph& graph, Function function, DType dtype) {
  const auto total = [&graph, function, dtype](const Sizes& shape, const Size& count,
                                               const Candidate& candidate) -> Tensor& {
    return graph.reduce(function, dtype, shape, {count}, [&](const Exprs& index, const Exprs& turn) {
      const auto [value, takes_part] = candidate(index, turn[0]);
      return select(takes_part, value, identity_of(function, dtype));
    });
  };
  return {total, std::bind_front(call, function)};
}

Monoid sum_in_logs(Graph& graph, DType dtype) {
  const auto finite = [](const Expr& peak) { return select(less(absolute(peak), infinity), peak, like(peak, 0)); };
  const auto total = [&graph, dtype, finite](const Sizes& shape, const Size& count,
                                             const Candidate& candidate) -> Tensor& {
    Tensor& shift = mapped(graph, monoid_of(graph, Function::maximum, dtype).total(shape, count, candidate), finite);
    Tensor& sum = monoid_of(graph, Function::add, dtype).total(shape, count, [&](const Exprs& index, const Expr& turn) {
      const auto [value, takes_part] = candidate(index, turn);
      return std::pair(exp_of(value - shift(index)), takes_part);
    });
    return graph.map(dtype, {&sum, &shift}, [](const Exprs& x) { return log_of(x[0]) + x[1]; });
  };
  return {total, [finite](const Expr& a, const Expr& b) {
            const Expr shift = finite(larger(a, b));
            return log_of(exp_of(a - shift) + exp_of(b - shift)) + shift;
          }};
}

Tensor& running(Graph& graph, const Monoid& monoid, Tensor& x, int axis, bool is_exclusive) {
  const Size extent = x.shape[axis];
  const bool is_short = extent.most() <= 2 * block_length;
  const Size length = is_short ? extent : block_length;
  const auto at = [&](const Exprs& index, const Expr& position) {
    return x(with_item(index, axis, clamped(position, extent)));
  };
  Tensor& within = monoid.total(x.shape, length, [&](const Exprs& index, const Expr& turn) {
    const Expr other = quotient(index[axis], length) * whole(length) + turn;
    return std::pair(at(index, other), inside(index[axis] - other - whole(is_exclusive ? 1 : 0), length));
  });
  if (is_short) return within;
  Tensor& blocks = monoid.total(with_item(x.shape, axis, divided_up(extent, length)), length,
                                [&](const Exprs& index, const Expr& turn) {
                                  const Expr position = index[axis] * whole(length) + turn;
                                  return std::pair(at(index, position), inside(position, extent));
                                });
  Tensor& before = running(graph, monoid, blocks, axis, true);
  return graph.compute(within.dtype, x.shape, [&](const Exprs& index) {
    return monoid.combine(before(with_item(index, axis, quotient(index[axis], length))), within(index));
  });
}

Rule running_rule(std::string_view type, Function combine) {
  return {type, "exclusive reverse", [=](Operator& op) -> Results {
            const int axis = axis_among(op[0].rank(), op.size(1).pinned());
            const auto in_order = [&](Tensor& x) -> Tensor& {
              return !op.flag("reverse") ? x : op.graph.compute(x.dtype, x.shape, [&](const Exprs& index) {
                return x(with_item(index, axis, whole(x.shape[axis] - 1) - index[axis]));
              });
            };
            Tensor& totals = cumulative(op.graph, combine, in_order(op[0]), axis, op.flag("exclusive"));
            return converted(op.graph, in_order(totals), op[0].dtype);
          }};
}

Results running_sum_in_logs(Operator& op) {
  Tensor& totals = running(op.graph, sum_in_logs(op.graph, value_type(op[0].dtype)), op[0], op.axis(0), false);
  return converted(op.graph, totals, op[0].dtype);
}

}  // namespace

Tensor& cumulative(Graph& graph, Function combine, Tensor& x, int axis, bool is_exclusive) {
  return running(graph, monoid_of(graph, combine, value_type(x.dtype)), x, axis, is_exclusive);
}

std::vector<Rule> cumulative_rules() {
  return {running_rule("CumSum", Function::add),
          running_rule("CumProd", Function::multiply),
          {"LogCumSumExp", "axis", running_sum_in_logs}};
}

}  // namespace bitlathe::graph::onnx
