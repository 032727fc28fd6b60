// The operators that read between a tensor's elements.
#include <cmath>
#include <numeric>

#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t most_unrolled_taps = 4;

Expr as_real(const Size& size) { return real(whole(size)); }

// The weight of an element at that distance: a triangle, or Keys's cubic with the parameter `a`.
Expr tent(const Expr& distance) { return larger(real(1) - absolute(distance), real(0)); }

Expr cubic(const Expr& distance, double a) {
  const Expr d = absolute(distance);
  return select(less(d, 1), (d * (a + 2) - (a + 3)) * d * d + 1,
                select(less(d, 2), (((d - 5) * d + 8) * d - 4) * a, real(0)));
}

// One axis of a Resize.
struct Stretch {
  int axis;
  Size from;
  Size to;
  Expr scale;
  Expr start = real(0);  // of the region, as a share of the axis
  Expr end = real(1);

  [[nodiscard]] Expr source(const Expr& position, std::string_view mode) const {
    const Expr x = real(position);
    const Expr last = as_real(from - 1);
    if (mode == "asymmetric") return x / scale;
    if (mode == "tf_half_pixel_for_nn") return (x + 0.5) / scale;
    if (mode == "align_corners") return to == 1 ? real(0) : x * last / as_real(to - 1);
    if (mode == "tf_crop_and_resize")
      return to == 1 ? (start + end) * 0.5 * last : start * last + x * (end - start) * last / as_real(to - 1);
    if (mode == "pytorch_half_pixel" && to == 1) return real(0);
    const Expr centered = (x + 0.5) / scale - 0.5;
    return mode == "half_pixel_symmetric" ? centered + (as_real(from) - as_real(to) / scale) * 0.5 : centered;
  }
};

class Resizer {
 public:
  explicit Resizer(Operator& op)
      : op_(&op),
        mode_(op.word("mode", "nearest")),
        coordinates_(op.node.opset < 11 ? "asymmetric" : op.word("coordinate_transformation_mode", "half_pixel")),
        rounding_(op.node.opset < 11 ? "floor" : op.word("nearest_mode", "round_prefer_floor")) {}

  Tensor& run() {
    Graph& graph = op_->graph;
    const DType dtype = (*op_)[0].dtype;
    Tensor* x = &(*op_)[0];
    std::vector<Stretch> all = stretches();
    std::erase_if(all, [&](const Stretch& one) {
      return identical(one.from, one.to) && known_number(one.scale) == 1 && coordinates_ != "tf_crop_and_resize";
    });
    // Only the last axis needs a gather for each element, so it goes when there are fewest.
    if (!all.empty() && all.back().to.hint() > all.back().from.hint()) std::ranges::reverse(all);
    for (const Stretch& one : all) x = mode_ == "nearest" ? &nearest(*x, one) : &interpolated(*x, one);
    if (is_integer(dtype) && x->dtype != dtype)
      x = &mapped(graph, *x, [](const Expr& y) { return call(Function::round, y); });
    x = &converted(graph, *x, dtype);
    return coordinates_ != "tf_crop_and_resize" ? *x : graph.compute(dtype, x->shape, [&](const Exprs& index) {
      Expr is_inside = truth(true);
      for (const Stretch& one : all) {
        const Expr source = one.source(index[one.axis], coordinates_);
        is_inside = is_inside & is_at_most(real(0), source) & is_at_most(source, as_real(one.from - 1));
      }
      return select(is_inside, (*x)(index), number(op_->real("extrapolation_value", 0), value_type(dtype)));
    });
  }

 private:
  [[nodiscard]] Exprs reals_in(std::size_t position, std::size_t count) const {
    Exprs given = op_->has(position) ? op_->values(position) : Exprs{};
    if (!given.empty() && given.size() != count)
      throw value_error("its input {} has {} numbers, but must have {}", position, given.size(), count);
    for (Expr& one : given) one = real(one);
    return given;
  }

  [[nodiscard]] std::vector<Stretch> stretches() const {
    const Sizes& shape = (*op_)[0].shape;
    Shape axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    axes_among(std::ssize(shape), axes = op_->integers("axes", axes));
    Exprs scales = reals_in(op_->node.opset < 11 ? 1 : 2, axes.size());
    for (const double scale : op_->find("scales") != nullptr ? op_->find("scales")->reals : std::vector<double>{})
      scales.push_back(real(scale));
    const Sizes sizes = op_->has(3) ? op_->sizes(3) : Sizes{};
    if (scales.size() + sizes.size() != axes.size() || (!scales.empty() && !sizes.empty()))
      throw value_error("it needs either {0} scales or {0} sizes", axes.size());
    const Exprs region = coordinates_ == "tf_crop_and_resize" ? reals_in(1, 2 * axes.size()) : Exprs{};
    std::vector<Stretch> all;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      const int axis = axis_among(std::ssize(shape), axes[i]);
      Stretch& one = all.emplace_back(Stretch{axis, shape[axis], 0, nullptr});
      if (!region.empty()) std::tie(one.start, one.end) = std::tie(region[i], region[axes.size() + i]);
      one.to = sizes.empty() ? scaled(one.from, scales[i]) : sizes[i];
      const std::optional<Size> ratio = exact_quotient(one.to, one.from);
      one.scale = sizes.empty() ? scales[i] : ratio ? as_real(*ratio) : as_real(one.to) / as_real(one.from);
      if (one.from == 0 && one.to != 0) throw value_error("axis {} is empty", axis);
    }
    if (const std::string policy = op_->word("keep_aspect_ratio_policy", "stretch");
        policy != "stretch" && !sizes.empty()) {
      Expr scale = all[0].scale;
      for (const Stretch& one : all)
        scale = policy == "not_larger" ? smaller(scale, one.scale) : larger(scale, one.scale);
      for (Stretch& one : all) std::tie(one.scale, one.to) = std::pair(scale, as_size(scale * as_real(one.from) + 0.5));
    }
    return all;
  }

  static Size scaled(const Size& extent, const Expr& scale) {
    const double known = known_number(scale).value_or(0.5);
    if (!(known > 0 && known < 1e9)) throw value_error("it has the scale {}", known);
    if (known == std::floor(known)) return extent * static_cast<std::int64_t>(known);
    return std::floor(1 / known) * known == 1 && known_number(scale) ? extent / std::llround(1 / known)
                                                                     : as_size(as_real(extent) * scale);
  }

  Tensor& nearest(Tensor& x, const Stretch& one) const {
    Graph& graph = op_->graph;
    const std::optional<Size> ratio = exact_quotient(one.to, one.from);
    const bool repeats =
        ratio && same(one.scale, as_real(*ratio)) &&
        (coordinates_ == "asymmetric" ? rounding_ == "floor"
                                      : coordinates_ == "half_pixel" && rounding_.starts_with("round"));
    Tensor& places = graph.compute(DType::int64, {one.to}, [&](const Exprs& at) {
      if (repeats) return quotient(at[0], *ratio);
      const Expr source = one.source(at[0], coordinates_);
      const bool is_up = op_->node.opset < 11 ? known_number(one.scale) < 1 && op_->node.type == "Resize"
                                              : rounding_ == "ceil" || rounding_ == "round_prefer_floor";
      const Expr half = real(rounding_.starts_with("round") ? 0.5 : 0);
      return between(is_up ? ceiling_of(source - half) : floor_of(source + half), 0, infinity);
    });
    return graph.compute(x.dtype, with_item(x.shape, one.axis, one.to), [&](const Exprs& index) {
      const Expr& at = index[one.axis];
      return x(with_item(index, one.axis, repeats ? quotient(at, *ratio) : nearest_inside(places({at}), one.from)));
    });
  }

  // To filter, the weights' curve is widened by the factor that the axis shrinks by.
  Tensor& interpolated(Tensor& x, const Stretch& one) const {
    Graph& graph = op_->graph;
    const Expr squeeze = op_->flag("antialias") ? smaller(one.scale, real(1)) : real(1);
    const Size reach = as_size(ceiling_of(real(mode_ == "cubic" ? 2 : 1) / squeeze));
    const Sizes table{one.to, 2 * reach};
    const auto place = [&](const Exprs& at) {
      return floor_of(one.source(at[0], coordinates_)) + real(at[1] - whole(reach - 1));
    };
    Tensor& places = graph.compute(DType::int32, table, [&](const Exprs& at) {
      return smaller(larger(place(at), real(0)), as_real(one.from - 1));
    });
    Tensor* weights = &graph.compute(DType::float32, table, [&](const Exprs& at) {
      const Expr distance = (place(at) - one.source(at[0], coordinates_)) * squeeze;
      const Expr weight = mode_ == "cubic" ? cubic(distance, op_->real("cubic_coeff_a", -0.75)) : tent(distance);
      return op_->flag("exclude_outside") ? select(is_equal(place(at), real(places(at))), weight, real(0)) : weight;
    });
    if (op_->flag("antialias") || op_->flag("exclude_outside")) {
      weights = &graph.map(DType::float32, {weights, &reduced(graph, Function::add, *weights, {false, true})},
                           [](const Exprs& w) { return select(is_equal(w[1], real(0)), w[0], w[0] / w[1]); });
    }
    const DType dtype = x.dtype == DType::float64 ? x.dtype : DType::float32;
    const auto term = [&](const Exprs& index, const Exprs& tap) {
      const Exprs at{index[one.axis], tap[0]};
      return cast((*weights)(at), dtype) * cast(x(with_item(index, one.axis, checked(places(at), one.from))), dtype);
    };
    const Sizes shape = with_item(x.shape, one.axis, one.to);
    if (!reach.is_fixed() || table[1] > most_unrolled_taps)
      return graph.reduce(Function::add, dtype, shape, {table[1]}, term);
    return graph.compute(dtype, shape, [&](const Exprs& index) {
      Expr sum = term(index, {whole(0)});
      for (std::int64_t tap = 1; tap < table[1]; ++tap) sum = sum + term(index, {whole(tap)});
      return sum;
    });
  }

  Operator* op_;
  std::string mode_;
  std::string coordinates_;
  std::string rounding_;
};

// Into [low, high], as between two mirrors.
Expr reflected(const Expr& x, const Expr& low, const Expr& high) {
  const Expr period = (high - low) * 2;
  const Expr phase = x - low - floor_of((x - low) / period) * period;
  return select(is_equal(period, real(0)), low, low + smaller(phase, period - phase));
}

Results grid_sample(Operator& op) {
  Graph& graph = op.graph;
  const int count = op[0].rank() - 2;
  op.need_rank(1, op[0].rank());
  if (count < 1 || op[1].shape.back() != count || op[1].shape[0] != op[0].shape[0] || op[0].count() == 0)
    throw value_error("a grid of {} does not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  const std::string mode = op.word("mode", "linear");
  const std::string padding = op.word("padding_mode", "zeros");
  const std::int64_t taps = mode == "nearest" ? 1 : mode.ends_with("cubic") ? 4 : 2;
  const Sizes table = with_item(op[1].shape, count + 1, taps);
  std::vector<std::pair<Tensor*, Tensor*>> sides;  // for each axis, the places and the weights
  for (int axis = 0; axis < count; ++axis) {
    const Expr last = as_real(op[0].shape[2 + axis] - 1);
    const Expr margin = real(op.flag("align_corners") ? 0 : 0.5);
    const auto padded = [&](const Expr& x) {
      const Expr mirrored = padding == "reflection" ? reflected(x, negated(margin), last + margin) : x;
      return smaller(larger(mirrored, real(0)), last);
    };
    const auto source = [&](const Exprs& at) {
      const Expr share = (real(op[1](with_item(at, count + 1, whole(count - 1 - axis)))) + 1) * 0.5;
      const Expr x = share * (last + margin * 2) - margin;
      return padding == "zeros" || taps == 4 ? x : padded(x);
    };
    const auto place = [&](const Exprs& at) {
      return taps == 1 ? call(Function::round, source(at))
                       : floor_of(source(at)) + real(at.back() - whole(taps / 2 - 1));
    };
    Tensor& places = graph.compute(DType::int32, table, [&](const Exprs& at) { return padded(place(at)); });
    sides.emplace_back(&places, &graph.compute(DType::float32, table, [&](const Exprs& at) {
      const Expr distance = place(at) - source(at);
      const Expr weight = taps == 1 ? real(1) : taps == 4 ? cubic(distance, -0.75) : tent(distance);
      return padding == "zeros" ? select(is_equal(padded(place(at)), place(at)), weight, real(0)) : weight;
    }));
  }
  const Sizes shape = spliced(spliced(op[1].shape, count + 1, count + 2), 1, 1, {op[0].shape[1]});
  const DType dtype = op[0].dtype == DType::float64 ? op[0].dtype : DType::float32;
  Tensor& sums =
      graph.reduce(Function::add, dtype, shape, Sizes(count, taps), [&](const Exprs& index, const Exprs& tap) {
        Exprs source{index[0], index[1]};
        Expr weight = real(1);
        for (int axis = 0; axis < count; ++axis) {
          const Exprs at = spliced(index, 1, 2) + Exprs{tap[axis]};
          source.push_back(checked((*sides[axis].first)(at), op[0].shape[2 + axis]));
          weight = weight * (*sides[axis].second)(at);
        }
        return select(is_equal(weight, real(0)), number(0, dtype), cast(weight, dtype) * cast(op[0](source), dtype));
      });
  return converted(graph, sums, op[0].dtype);
}

Results affine_grid(Operator& op) {
  const Sizes size = op.sizes(1);
  const std::int64_t count = std::ssize(size) - 2;
  if (count < 1) throw value_error("{} is no image's size", bracketed(size));
  op.need_shape(0, {size[0], count, count + 1});
  return op.graph.compute(
      op[0].dtype, spliced(spliced(size, count + 2, count + 2, {count}), 1, 2), [&](const Exprs& at) {
        Expr sum = op[0]({at[0], at.back(), whole(count)});
        for (int axis = 0; axis < count; ++axis) {
          const Expr x = cast(at[1 + axis], sum->dtype);
          const Expr extent = cast(whole(size[2 + axis]), sum->dtype);
          const Expr share = op.flag("align_corners") ? x / larger(extent - 1, like(x, 1)) : (x + 0.5) / extent;
          sum = sum + op[0]({at[0], at.back(), whole(count - 1 - axis)}) * (share * 2 - 1);
        }
        return sum;
      });
}

}  // namespace

std::vector<Rule> sampling_rules() {
  const auto resize = [](Operator& op) -> Results { return Resizer(op).run(); };
  return {
      {"Resize",
       "antialias axes cubic_coeff_a exclude_outside extrapolation_value mode=nearest|linear|cubic "
       "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|"
       "tf_half_pixel_for_nn|tf_crop_and_resize keep_aspect_ratio_policy=stretch|not_larger|not_smaller "
       "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
       resize},
      {"Upsample", "mode=nearest|linear scales", resize},
      {"GridSample", "align_corners mode=linear|bilinear|nearest|cubic|bicubic padding_mode=zeros|border|reflection",
       grid_sample},
      {"AffineGrid", "align_corners", affine_grid},
  };
}

}  // namespace bitlathe::graph::onnx
