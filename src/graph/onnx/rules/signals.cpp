// Fourier transforms, as products with a table, and the windows that go with them.
#include <numbers>

#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t longest_transform = 8192;
constexpr double faint = 0x1p-40;

// The cosine of `part` / `whole` of a turn, less `quarters` right angles. It is exact at the right angles.
Expr cosine_of_turn(const Expr& part, const Size& count, const Expr& quarters) {
  const Expr place = call(Function::modulo, part * whole(4) + (whole(1) - quarters) * whole(count), whole(4 * count));
  const Expr folded = select(less(place, whole(count)), place,
                             select(less(place, whole(3 * count)), whole(2 * count) - place, place - whole(4 * count)));
  return call(Function::sin, real(folded) / real(whole(count)) * (std::numbers::pi / 2));
}

// [bins, 2, samples, parts]: what a sample's real or imaginary part adds to those of a bin.
//
// A real signal's first and middle bins are real. Exporters write their phase with a test that takes an imaginary part
// of 0 for negative, and so gives -pi where atan2 gave +pi. A faint part, far below any rounding, keeps it at +pi.
Tensor& fourier_table(Graph& graph, const Sizes& shape, const Size& length, bool is_inverse) {
  if (length < 1 || length > longest_transform)
    throw value_error("a transform of {} points is not supported; the longest has {}", length, longest_transform);
  return graph.compute(DType::float32, shape, [&](const Exprs& at) {
    const Expr turns = at[0] * at[2] * whole(is_inverse ? 1 : -1);
    Expr entry = cosine_of_turn(turns, length, at[1] - at[3]);
    if (shape[3] != 1) return entry;
    const Expr vanishes = inside(at[1] - whole(1), 1) & inside(remainder(at[0] * 2, length), 1);
    return select(vanishes, cosine_of_turn(turns, length, whole(0)) * -faint, entry);
  });
}

void need_complex(const Operator& op) {
  if (op[0].dtype == DType::float64) throw type_error("it is not supported for float64");
  if (op[0].rank() < 2 || op[0].shape.back() < 1 || op[0].shape.back() > 2)
    throw value_error("its input is {}, but must end in an axis of 1 or 2", bracketed(op[0].shape));
}

// The inverse of one side gives a real signal, in which each bin but the first and the middle one counts twice.
Results transform(Operator& op) {
  need_complex(op);
  const int rank = op[0].rank();
  const int axis = axis_among(rank, op.has(2) ? op.size(2).pinned() : op.integer("axis", op.node.opset < 20 ? 1 : -2));
  const auto [is_inverse, is_one_sided] = std::pair(op.flag("inverse"), op.flag("onesided"));
  const bool is_real = is_inverse && is_one_sided;
  if (axis == rank - 1) throw value_error("its last axis holds the parts of numbers");
  const Size length = op.has(1) ? op.size(1) : is_real ? 2 * op[0].shape[axis] - 2 : op[0].shape[axis];
  const Sizes shape{is_one_sided && !is_real ? length / 2 + 1 : length, is_real ? 1 : 2,
                    std::min(op[0].shape[axis], is_real ? length / 2 + 1 : length), op[0].shape.back()};
  Tensor& plain = fourier_table(op.graph, shape, length, is_inverse);
  Tensor& table = !is_inverse ? plain : op.graph.compute(DType::float32, shape, [&](const Exprs& at) {
    const Expr is_twice = truth(is_real) & inside(at[2] - whole(1), (length - 1) / 2);
    return plain(at) * select(is_twice, real(2), real(1)) / real(whole(length));
  });
  const auto term = [&](const Exprs& index, const Exprs& from) {
    return op[0](with_item(with_item(index, axis, from[0]), rank - 1, from[1])) *
           table({index[axis], index.back(), from[0], from[1]});
  };
  return op.graph.reduce(Function::add, op[0].dtype,
                         with_item(with_item(op[0].shape, axis, shape[0]), rank - 1, shape[1]), {shape[2], shape[3]},
                         term);
}

Results short_time_transform(Operator& op) {
  Tensor& x = op[0].rank() == 2 ? op.graph.reshape(op[0], {op[0].shape[0], op[0].shape[1], 1}) : op[0];
  if (op[0].rank() != 2) op.need_rank(0, 3);
  if (op[0].rank() != 2) need_complex(op);
  const Size step = op.size(1);
  const Size length = op.has(3) ? op.size(3) : op.has(2) ? op[2].count() : x.shape[1];
  if (op.has(2)) op.need_shape(2, {length});
  if (step < 1 || length > x.shape[1])
    throw value_error("frames of {} in steps of {} do not fit {}", length, step, bracketed(x.shape));
  const Sizes shape{op.flag("onesided", true) ? length / 2 + 1 : length, 2, length, x.shape[2]};
  Tensor& plain = fourier_table(op.graph, shape, length, false);
  Tensor& table =
      !op.has(2) ? plain
                 : op.graph.compute(DType::float32, shape, [&](const Exprs& at) { return plain(at) * op[2]({at[2]}); });
  const auto term = [&](const Exprs& at, const Exprs& from) {
    return x({at[0], at[1] * whole(step) + from[0], from[1]}) * table({at[2], at[3], from[0], from[1]});
  };
  return op.graph.reduce(Function::add, x.dtype, {x.shape[0], (x.shape[1] - length) / step + 1, shape[0], 2},
                         {length, shape[3]}, term);
}

// A sum of cosines, with these weights.
Rule window_rule(std::string_view type, std::string_view attributes,
                 std::array<double, 3> (*weights)(const Operator&)) {
  return {type, attributes, [=](Operator& op) -> Results {
            const Size size = op.size(0);
            const Size period = std::max<Size>(op.flag("periodic", true) ? size : size - 1, 1);
            return op.graph.compute(type_numbered(op.integer("output_datatype", 1)).dtype, {size},
                                    [&](const Exprs& at) {
                                      const auto [constant, first, second] = weights(op);
                                      return cosine_of_turn(at[0] * 2, period, whole(0)) * second -
                                             cosine_of_turn(at[0], period, whole(0)) * first + constant;
                                    });
          }};
}

std::array<double, 3> hamming(const Operator& op) {
  const double alpha = op.node.opset < 29 ? 25.0 / 46 : 0.54;
  return {op.real("alpha", alpha), op.real("beta", 1 - alpha), 0};
}

}  // namespace

std::vector<Rule> signal_rules() {
  return {
      {"DFT", "axis inverse onesided", transform},
      {"STFT", "onesided", short_time_transform},
      window_rule("HannWindow", "output_datatype periodic", [](const Operator&) { return std::array{0.5, 0.5, 0.0}; }),
      window_rule("BlackmanWindow", "output_datatype periodic",
                  [](const Operator&) { return std::array{0.42, 0.5, 0.08}; }),
      window_rule("HammingWindow", "alpha beta output_datatype periodic", hamming),
  };
}

}  // namespace bitlathe::graph::onnx
