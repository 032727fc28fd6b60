// RoiAlign. Each bin of a region has a grid of samples, and each sample lies between two elements along either axis.
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t most_samples = 1 << 12;  // along a bin's side

// Axis 0 is the height, though a region is (x1, y1, x2, y2).
struct Side {
  Side(const Operator& op, int axis, const Expr& region)
      : bins(op.integer(axis == 0 ? "output_height" : "output_width", 1)) {
    op.need_rank(1, 2);
    op.need_shape(1, {op[1].shape[0], 4});
    if (bins < 1) throw value_error("it has {} bins along an axis", bins);
    const bool is_shifted = op.word("coordinate_transformation_mode",
                                    op.node.opset < 16 ? "output_half_pixel" : "half_pixel") == "half_pixel";
    const auto corner = [&](int number) {
      return real(op[1]({region, whole(2 * number + 1 - axis)})) * op.real("spatial_scale", 1) - (is_shifted ? 0.5 : 0);
    };
    start = corner(0);
    bin = (is_shifted ? corner(1) - start : larger(corner(1) - start, real(1))) / static_cast<double>(bins);
    const std::int64_t given = op.integer("sampling_ratio", 0);
    samples = given > 0 ? real(whole(given)) : ceiling_of(bin);
  }

  std::int64_t bins;
  Expr start;
  Expr bin;
  Expr samples;  // in each
};

// The most that any region has. Without a sampling ratio it depends on them, and so starts a new stage.
Results count_samples(Operator& op) {
  if (op.integer("sampling_ratio", 0) > 0) return op.list({op.integer("sampling_ratio")});
  op.need_rank(1, 2);
  Tensor& most = op.graph.reduce(Function::maximum, DType::float32, {1}, {op[1].shape[0]},
                                 [&](const Exprs& /*only*/, const Exprs& region) {
                                   return larger(Side(op, 0, region[0]).samples, Side(op, 1, region[0]).samples);
                                 });
  return op.graph.map(DType::int64, {&most}, [](const Exprs& x) { return wide(between(x[0], 1, 2 * most_samples)); });
}

// Each is [regions, bins, samples, 2]. A region with fewer samples repeats its last, which a mean does not count.
struct Taps {
  Tensor* places;
  Tensor* weights;
};

Taps taps_of(const Operator& op, int axis, const Size& samples, bool is_mean) {
  const Sizes shape{op[1].shape[0], Side(op, axis, whole(0)).bins, samples, 2};
  const Expr last = real(whole(op[0].shape[2 + axis] - 1));
  const auto source = [&](const Exprs& at) {
    const Side side(op, axis, at[0]);
    const Expr sample = smaller(real(at[2]), side.samples - 1);
    return side.start + real(at[1]) * side.bin + (sample + 0.5) * side.bin / side.samples;
  };
  const auto within = [&](const Expr& x) { return smaller(larger(x, real(0)), last); };
  const auto place = [&](const Exprs& at) { return within(floor_of(within(source(at))) + real(at[3])); };
  const auto weight = [&](const Exprs& at) {
    const Expr x = source(at);
    const Expr count = Side(op, axis, at[0]).samples;
    const Expr past = within(x) - floor_of(within(x));
    const Expr share = select(inside(at[3], 1), real(1) - past, past);
    const Expr counts =
        is_at_most(real(-1), x) & is_at_most(x, last + 1) & less(is_mean ? real(at[2]) : real(0), count);
    return select(counts, is_mean ? share / count : share, real(0));
  };
  return {&op.graph.compute(DType::int32, shape, place), &op.graph.compute(DType::float32, shape, weight)};
}

Results pool_regions(Operator& op) {
  op.need_rank(0, 4);
  op.need_rank(1, 2);
  op.need_shape(2, {op[1].shape[0]});
  const Sizes& image = op[0].shape;
  const Size samples = op.size(3);
  if (samples < 1 || samples > most_samples)
    throw value_error("a bin needs {} samples along a side, but may have from 1 to {}", samples, most_samples);
  op.check_indices(2, {image[0]});
  const bool is_mean = op.word("mode", "avg") == "avg";
  const Taps down = taps_of(op, 0, samples, is_mean);
  const Taps across = taps_of(op, 1, samples, is_mean);
  const auto term = [&](const Exprs& at, const Exprs& tap) {
    const Exprs y{at[0], at[2], tap[0], tap[1]};
    const Exprs x{at[0], at[3], tap[2], tap[3]};
    return (*down.weights)(y) * (*across.weights)(x)*real(op[0]({checked(op[2]({at[0]}), image[0]), at[1],
                                                                 checked((*down.places)(y), image[2]),
                                                                 checked((*across.places)(x), image[3])}));
  };
  const Sizes shape{op[1].shape[0], image[1], down.places->shape[1], across.places->shape[1]};
  return converted(op.graph,
                   op.graph.reduce(is_mean ? Function::add : Function::maximum, DType::float32, shape,
                                   {samples, 2, samples, 2}, term),
                   op[0].dtype);
}

std::vector<Node> in_two_steps(Node node) {
  node.inputs.resize(3);
  Node count = node;
  count.type += "#samples";
  count.outputs = {text("{}#samples", join(node.outputs, " "))};
  node.type += "#pool";
  node.inputs.push_back(count.outputs[0]);
  return {count, node};
}

}  // namespace

std::vector<Rule> region_rules() {
  constexpr std::string_view attributes =
      "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height output_width "
      "sampling_ratio spatial_scale";
  return {{"RoiAlign", {}, {}, in_two_steps},
          {"RoiAlign#samples", attributes, count_samples},
          {"RoiAlign#pool", attributes, pool_regions}};
}

}  // namespace bitlathe::graph::onnx
