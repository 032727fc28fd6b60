// The operators that pick some of a tensor's elements.
#include <algorithm>
#include <numeric>

#include "base/support/integers.hpp"
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t farthest = std::int64_t{1} << 41;  // beyond any extent

Shape first_axes(std::size_t count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Tensor& strided(Operator& op, const Sizes& shape, const Sizes& starts, const Sizes& steps) {
  return op.graph.compute(op[0].dtype, shape, [&](Exprs index) {
    for (std::size_t i = 0; i < index.size(); ++i) index[i] = weighted_sum({index[i]}, {steps[i]}, starts[i]);
    return op[0](index);
  });
}

Results slice(Operator& op) {
  const Sizes starts = op.either("starts", 1).value_or(Sizes{});
  const Sizes ends = op.either("ends", 2).value_or(Sizes{});
  const Shape axes = pinned(op.either("axes", 3).value_or(sizes_of(first_axes(starts.size()))));
  const Sizes steps = op.has(4) ? op.sizes(4) : Sizes(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0)
    throw value_error("its starts, ends, axes and steps must be as many, and no step 0");
  axes_among(op[0].rank(), axes);
  Sizes shape = op[0].shape;
  Sizes firsts(shape.size(), 0);
  Sizes strides(shape.size(), 1);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = axis_among(op[0].rank(), axes[i]);
    const Size extent = shape[axis];
    const Size step = strides[axis] = std::clamp<Size>(steps[i], -farthest, farthest);
    const auto bound = [&](const Size& given, const Size& least) {
      const Size at = std::clamp<Size>(given, -farthest, farthest);
      return std::min(std::max(at < 0 ? at + extent : at, least), step > 0 ? extent : extent - 1);
    };
    firsts[axis] = bound(starts[i], 0);
    const Size distance = step > 0 ? bound(ends[i], 0) - firsts[axis] : firsts[axis] - bound(ends[i], -1);
    shape[axis] = divided_up(std::max<Size>(distance, 0), step > 0 ? step : -step);
  }
  return strided(op, shape, firsts, strides);
}

Results split(Operator& op) {
  const int axis = op.axis(0);
  const Size extent = op[0].shape[axis];
  const std::int64_t count = std::ssize(op.node.outputs);
  Sizes even(count, divided_up(extent, count));
  even.back() = extent - even[0] * (count - 1);
  const Sizes sizes = op.either("split", 1).value_or(even);
  const auto fits = [&](const Size& size) { return size >= 0 && size <= extent; };
  if (std::ssize(sizes) != count || !std::ranges::all_of(sizes, fits) ||
      std::reduce(sizes.begin(), sizes.end()) != extent)
    throw value_error("{} cannot be cut into the {} parts {}", extent, count, bracketed(sizes));
  std::vector<Tensor*> parts;
  Sizes shape = op[0].shape;
  Sizes starts(shape.size(), 0);
  for (const Size& size : sizes) {
    shape[axis] = size;
    parts.push_back(&strided(op, shape, starts, Sizes(shape.size(), 1)));
    starts[axis] += size;
  }
  return parts;
}

Results gather(Operator& op) {
  const int axis = op.axis(0);
  const int end = axis + op[1].rank();
  op.check_indices(1, {op[0].shape[axis]});
  return op.graph.compute(op[0].dtype, spliced(op[0].shape, axis, axis + 1, op[1].shape), [&](const Exprs& index) {
    const Expr position = op[1]({index.begin() + axis, index.begin() + end});
    return op[0](spliced(index, axis, end, {checked(position, op[0].shape[axis])}));
  });
}

Results gather_elements(Operator& op) {
  const int axis = op.axis(0);
  for (int i = 0; i < op[0].rank(); ++i) {
    if (op[1].rank() != op[0].rank() || (i != axis && op[1].shape[i] > op[0].shape[i]))
      throw value_error("indices of shape {} do not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  }
  op.check_indices(1, {op[0].shape[axis]});
  return op.graph.compute(op[0].dtype, op[1].shape, [&](const Exprs& index) {
    return op[0](spliced(index, axis, axis + 1, {checked(op[1](index), op[0].shape[axis])}));
  });
}

Results gather_slices(Operator& op) {
  const std::int64_t batch = op.integer("batch_dims", 0);
  const int outer = op[1].rank() - 1;
  if (batch < 0 || batch > outer || batch + op[1].shape.back() > op[0].rank() ||
      !std::equal(op[1].shape.begin(), op[1].shape.begin() + batch, op[0].shape.begin()))
    throw value_error("indices of shape {} do not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  const auto named = static_cast<int>(op[1].shape.back().pinned());
  op.check_indices(1, {op[0].shape.begin() + batch, op[0].shape.begin() + batch + named});
  const Sizes shape = spliced(op[0].shape, 0, batch + named, {op[1].shape.begin(), op[1].shape.end() - 1});
  return op.graph.compute(op[0].dtype, shape, [&](const Exprs& index) {
    Exprs picked;
    for (int i = 0; i < named; ++i)
      picked.push_back(checked(op[1](spliced(index, outer, std::ssize(index), {whole(i)})), op[0].shape[batch + i]));
    return op[0](spliced(index, batch, outer, picked));
  });
}

Expr padded_index(const Expr& at, const Size& extent, std::string_view mode) {
  if (mode == "wrap") return remainder(at, extent);
  if (mode != "reflect" || extent == 1) return clamped(at, extent);
  const Expr turn = remainder(at, 2 * extent - 2);
  return clamped(clamped(turn, extent) * 2 - turn, extent);
}

// A negative pad cuts, before the others are added.
Results pad(Operator& op) {
  const Shape axes = op.has(3) ? op.integers(3) : first_axes(op[0].rank());
  const Sizes pads = op.either("pads", 1).value_or(Sizes{});
  const std::string mode = op.word("mode", "constant");
  if (pads.size() != 2 * axes.size()) throw value_error("the pads {} do not fit {} axes", bracketed(pads), axes.size());
  axes_among(op[0].rank(), axes);
  Sizes shape = op[0].shape;
  Sizes kept = shape;
  Sizes cut(shape.size());
  Sizes added(shape.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = axis_among(op[0].rank(), axes[i]);
    const Size before = std::clamp<Size>(pads[i], -farthest, farthest);
    const Size after = std::clamp<Size>(pads[axes.size() + i], -farthest, farthest);
    (before < 0 ? cut : added)[axis] = before < 0 ? -before : before;
    kept[axis] = std::max<Size>(kept[axis] - cut[axis] + std::min<Size>(after, 0), 0);
    shape[axis] += before + after;
  }
  Tensor& x = strided(op, kept, cut, Sizes(shape.size(), 1));
  Tensor* given = op.has(2) && op[2].count() > 0 ? &op.graph.reshape(op[2], {}) : nullptr;
  return op.graph.compute(x.dtype, shape, [&](Exprs index) {
    Expr fill = given != nullptr ? (*given)({}) : number(op.real("value", 0), value_type(x.dtype));
    if (x.count() == 0 && mode != "constant") throw value_error("the mode '{}' has no elements to repeat", mode);
    if (x.count() == 0) return fill;
    Expr is_inside = number(1, DType::boolean);
    for (std::size_t i = 0; i < index.size(); ++i) {
      const Expr at = index[i] - whole(added[i]);
      if (mode == "constant") is_inside = is_inside & inside(at, kept[i]);
      index[i] = padded_index(at, kept[i], mode);
    }
    return select(is_inside, x(index), fill);
  });
}

Results triangle(Operator& op) {
  const Sizes diagonal = op.has(1) ? op.sizes(1) : Sizes{0};
  if (op[0].rank() < 2 || diagonal.size() != 1) throw value_error("it takes matrices, and one diagonal");
  return op.graph.compute(op[0].dtype, op[0].shape, [&](const Exprs& index) {
    const Expr above = index.back() - index.end()[-2] - whole(std::clamp<Size>(diagonal[0], -farthest, farthest));
    const Expr distance = op.integer("upper", 1) != 0 ? above : above * -1;
    return select(inside(distance, std::max<Size>(distance->high, 0) + 1), op[0](index),
                  number(0, value_type(op[0].dtype)));
  });
}

Results center(Operator& op) {
  const Shape axes = op.integers("axes", first_axes(op[0].rank()));
  const Sizes wanted = op.sizes(1);
  if (wanted.size() != axes.size())
    throw value_error("the shape {} does not fit {} axes", bracketed(wanted), axes.size());
  Sizes pads(2 * axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Size growth = wanted[i] - op[0].shape[axis_among(op[0].rank(), axes[i])];
    pads[i] = growth < 0 ? -(-growth / 2) : growth / 2;
    pads[axes.size() + i] = growth - pads[i];
  }
  return op.apply("Pad", {&op[0], &op.list(pads), nullptr, &op.list(sizes_of(axes))});
}

Results reverse_sequences(Operator& op) {
  const int batch = axis_among(op[0].rank(), op.integer("batch_axis", 1));
  const int time = axis_among(op[0].rank(), op.integer("time_axis", 0));
  op.need_shape(1, {op[0].shape[batch]});
  check_lengths(op, 1, op[0].shape[time]);
  return op.graph.compute(op[0].dtype, op[0].shape, [&](const Exprs& index) {
    const Expr length = wide(op[1]({index[batch]}));
    const Expr source = select(less(index[time], length), length - index[time] - 1, index[time]);
    return op[0](with_item(index, time, checked(source, op[0].shape[time])));
  });
}

}  // namespace

std::vector<Rule> indexing_rules() {
  return {
      {"Slice", "starts ends axes", slice},
      {"Split", "axis split num_outputs", split},
      {"Gather", "axis", gather},
      {"GatherElements", "axis", gather_elements},
      {"GatherND", "batch_dims", gather_slices},
      {"Pad", "mode=constant|edge|reflect|wrap pads value", pad},
      {"CenterCropPad", "axes", center},
      {"ReverseSequence", "batch_axis time_axis", reverse_sequences},
      {"Trilu", "upper", triangle},
  };
}

}  // namespace bitlathe::graph::onnx
