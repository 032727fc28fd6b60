// RoiAlign. Each bin of a region has a grid of samples, and each sample lies between two elements along either axis.
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t most_samples = 1 << 10;  // along a bin's side

std::int64_t bins_along(const Operator& op, int axis) {
  const std::int64_t bins = op.integer(axis == 0 ? "output_height" : "output_width", 1);
  if (bins < 1) throw value_error("it has {} bins along an axis", bins);
  return bins;
}

Size count_regions(const Operator& op) {
  op.need_rank(1, 2);
  op.need_shape(1, {op[1].shape[0], 4});
  return op[1].shape[0];
}

// A region along one axis. Axis 0 is the height, though a region is given as (x1, y1, x2, y2).
struct Side {
  Side(const Operator& op, int axis, const Expr& region) {
    const bool is_shifted = op.word("coordinate_transformation_mode",
                                    op.node.opset < 16 ? "output_half_pixel" : "half_pixel") == "half_pixel";
    const auto corner = [&](int number) {
      return real(op[1]({region, whole(2 * number + 1 - axis)})) * op.real("spatial_scale", 1) - (is_shifted ? 0.5 : 0);
    };
    start = corner(0);
    const Expr length = is_shifted ? corner(1) - start : larger(corner(1) - start, real(1));
    bin_length = length / static_cast<double>(bins_along(op, axis));
    const std::int64_t ratio = op.integer("sampling_ratio", 0);
    bin_samples = ratio > 0 ? real(whole(ratio)) : ceiling_of(bin_length);
  }

  Expr start;
  Expr bin_length;
  Expr bin_samples;
};

// The region, and the number of a sample along the axis, for a line and a sample of the tables below.
using Locator = std::function<std::pair<Expr, Expr>(int axis, const Expr& line, const Expr& sample)>;

// The two elements on either side of each sample, as tables of [lines, bins, samples, 2].
struct Taps {
  Taps(const Operator& op, int axis, const Size& lines, std::int64_t samples, const Locator& locate) {
    const Expr last = real(whole(op[0].shape[2 + axis] - 1));
    const auto side_at = [&](const Exprs& at) { return Side(op, axis, locate(axis, at[0], at[2]).first); };
    const auto source = [&](const Exprs& at) {
      const auto [start, length, count] = side_at(at);
      return start + real(at[1]) * length + (real(locate(axis, at[0], at[2]).second) + 0.5) * length / count;
    };
    const auto within = [&](const Expr& x) { return smaller(larger(x, real(0)), last); };
    const Sizes shape{lines, bins_along(op, axis), samples, 2};
    places = &op.graph.compute(DType::int32, shape,
                               [&](const Exprs& at) { return within(floor_of(within(source(at))) + real(at[3])); });
    weights = &op.graph.compute(DType::float32, shape, [&](const Exprs& at) {
      const Expr x = source(at);
      const Expr past = within(x) - floor_of(within(x));
      const Expr share = select(inside(at[3], 1), real(1) - past, past);
      const Expr weight = op.word("mode", "avg") == "avg" ? share / side_at(at).bin_samples : share;
      return select(less(x, -1) | less(last + 1, x), real(0), weight);
    });
  }

  Tensor* places;
  Tensor* weights;
};

class Pooling {
 public:
  Pooling(const Operator& op, const Size& lines, std::int64_t samples, Locator locate)
      : combine(op.word("mode", "avg") == "avg" ? Function::add : Function::maximum),
        shape{lines, op[0].shape[1], bins_along(op, 0), bins_along(op, 1)},
        op_(&op),
        locate_(std::move(locate)),
        down_(op, 0, lines, samples, locate_),
        across_(op, 1, lines, samples, locate_) {}

  // `tap` has a sample and one of its two elements, for the height and then for the width.
  [[nodiscard]] Expr term(const Exprs& at, const Exprs& tap) const {
    Tensor& images = (*op_)[0];
    const Exprs y{at[0], at[2], tap[0], tap[1]};
    const Exprs x{at[0], at[3], tap[2], tap[3]};
    const Expr weight = (*down_.weights)(y) * (*across_.weights)(x);
    const Expr element =
        images({checked((*op_)[2]({locate_(0, at[0], tap[0]).first}), images.shape[0]), at[1],
                checked((*down_.places)(y), images.shape[2]), checked((*across_.places)(x), images.shape[3])});
    return select(is_equal(weight, real(0)), real(0), weight * element);
  }

  Function combine;
  Sizes shape;

 private:
  const Operator* op_;
  Locator locate_;
  Taps down_;
  Taps across_;
};

// Each region is a line, with as many samples as any other.
Tensor& with_ratio(const Operator& op, std::int64_t ratio) {
  const Pooling pooling(op, count_regions(op), ratio,
                        [](int /*axis*/, const Expr& line, const Expr& sample) { return std::pair(line, sample); });
  return op.graph.reduce(pooling.combine, DType::float32, pooling.shape, {ratio, 2, ratio, 2},
                         std::bind_front(&Pooling::term, &pooling));
}

// Regions differ in their counts of samples, so each sample is a line, and is scattered into its region's result.
// `list` is [3, samples]: the region, and the sample's number along either axis.
Tensor& with_list(const Operator& op, Tensor& list) {
  const Size regions = count_regions(op);
  const auto region_of = [&](const Expr& line) { return checked(list({whole(0), line}), regions); };
  const Pooling pooling(op, list.shape[1], 1, [&](int axis, const Expr& line, const Expr& /*only*/) {
    return std::pair(region_of(line), list({whole(1 + axis), line}));
  });
  Tensor& start = op.graph.compute(DType::float32, with_item(pooling.shape, 0, regions), [&](const Exprs& at) {
    const Expr has_samples = less(real(0), smaller(Side(op, 0, at[0]).bin_samples, Side(op, 1, at[0]).bin_samples));
    return select(has_samples, identity_of(pooling.combine, DType::float32), real(0));
  });
  Tensor& samples = op.graph.compute(DType::float32, pooling.shape, [&](const Exprs& at) {
    const auto corner = [&](int y, int x) { return pooling.term(at, {whole(0), whole(y), whole(0), whole(x)}); };
    const auto row = [&](int y) { return call(pooling.combine, corner(y, 0), corner(y, 1)); };
    return call(pooling.combine, row(0), row(1));
  });
  return op.graph.scatter(
      start, samples, [&](const Exprs& at) { return with_item(at, 0, region_of(at[0])); }, pooling.combine);
}

Results pool_regions(Operator& op) {
  op.need_rank(0, 4);
  op.need_shape(2, {count_regions(op)});
  if (value_type(op[0].dtype) != DType::float32) throw type_error("it is not supported for {}", name_of(op[0].dtype));
  const std::int64_t ratio = op.integer("sampling_ratio", 0);
  if (ratio < 0 || ratio > most_samples)
    throw value_error("its sampling_ratio is {}, but must be from 0 to {}", ratio, most_samples);
  check_lengths(op, 2, op[0].shape[0] - 1);  // which refuses a negative image too
  return converted(op.graph, ratio > 0 ? with_ratio(op, ratio) : with_list(op, op[3]), op[0].dtype);
}

// The most samples in a bin of any region, along each axis. NaN counts as too many.
Results widest_grid(Operator& op) {
  const auto samples = [&](const Exprs& axis, const Exprs& region) {
    const Expr count =
        select(inside(axis[0], 1), Side(op, 0, region[0]).bin_samples, Side(op, 1, region[0]).bin_samples);
    return wide(select(is_at_most(count, real(most_samples)), count, real(most_samples + 1)));
  };
  return op.graph.reduce(Function::maximum, DType::int64, {2}, {count_regions(op)}, samples);
}

// For each region, which samples of that grid it has.
Results used_samples(Operator& op) {
  Sizes shape{count_regions(op)};
  for (const Size& most : op.sizes(3)) {
    if (most > most_samples)
      throw value_error("a region is NaN, or so large that a bin needs over {} samples along a side", most_samples);
    shape.push_back(std::max<Size>(most, 1));
  }
  return op.graph.compute(DType::boolean, shape, [&](const Exprs& at) {
    return less(real(at[1]), Side(op, 0, at[0]).bin_samples) & less(real(at[2]), Side(op, 1, at[0]).bin_samples);
  });
}

// Without a sampling ratio, three nodes first list the samples.
std::vector<Node> expand_regions(Node node) {
  node.inputs.resize(3);
  const auto name = [&](std::string_view role) { return text("{}#{}", join(node.outputs, " "), role); };
  const auto part = [&](std::string_view role, const std::string& extra, std::vector<std::string> outputs) {
    return Node{text("RoiAlign#{}", role),
                spliced(node.inputs, 3, 3, {extra}),
                std::move(outputs),
                node.attributes,
                node.name,
                node.opset};
  };
  if (Attributes{node}.integer("sampling_ratio", 0) != 0) return {part("pool", "", node.outputs)};
  return {part("grid", "", {name("grid")}), part("used", name("grid"), {name("used")}),
          Node{"NonZero", {name("used")}, {name("list")}, {}, node.name, newest_opset},
          part("pool", name("list"), node.outputs)};
}

}  // namespace

std::vector<Rule> region_rules() {
  constexpr std::string_view attributes =
      "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height output_width "
      "sampling_ratio spatial_scale";
  return {{"RoiAlign", {}, {}, expand_regions},
          {"RoiAlign#grid", attributes, widest_grid},
          {"RoiAlign#used", attributes, used_samples},
          {"RoiAlign#pool", attributes, pool_regions}};
}

}  // namespace bitlathe::graph::onnx
