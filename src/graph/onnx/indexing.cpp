// The operators that pick some of a tensor's elements.
#include <algorithm>
#include <numeric>

#include "base/support/integers.hpp"
#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t farthest = std::int64_t{1} << 41;  // beyond any extent

Shape first_axes(std::size_t count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Tensor& strided(Operator& op, const Shape& shape, const Shape& starts, const Shape& steps) {
  return op.graph.compute(op[0].dtype, shape, [&](Exprs index) {
    for (std::size_t i = 0; i < index.size(); ++i) index[i] = weighted_sum({index[i]}, {steps[i]}, starts[i]);
    return op[0](index);
  });
}

Results slice(Operator& op) {
  const Shape starts = op.either("starts", 1).value_or(Shape{});
  const Shape ends = op.either("ends", 2).value_or(Shape{});
  const Shape axes = op.either("axes", 3).value_or(first_axes(starts.size()));
  const Shape steps = op.has(4) ? op.integers(4) : Shape(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0)
    throw value_error("its starts, ends, axes and steps must be as many, and no step 0");
  axes_among(op[0].rank(), axes);
  Shape shape = op[0].shape;
  Shape firsts(shape.size(), 0);
  Shape strides(shape.size(), 1);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = axis_among(op[0].rank(), axes[i]);
    const std::int64_t extent = shape[axis];
    const std::int64_t step = strides[axis] = std::clamp(steps[i], -farthest, farthest);
    const auto bound = [&](std::int64_t at, std::int64_t least) {
      return std::min(std::max(at < 0 ? at + extent : at, least), step > 0 ? extent : extent - 1);
    };
    firsts[axis] = bound(starts[i], 0);
    const std::int64_t distance = step > 0 ? bound(ends[i], 0) - firsts[axis] : firsts[axis] - bound(ends[i], -1);
    shape[axis] = ceil_div(std::max<std::int64_t>(distance, 0), std::abs(step));
  }
  return strided(op, shape, firsts, strides);
}

Results split(Operator& op) {
  const int axis = op.axis(0);
  const std::int64_t extent = op[0].shape[axis];
  const std::int64_t count = std::ssize(op.node.outputs);
  Shape even(count, ceil_div(extent, count));
  even.back() = extent - even[0] * (count - 1);
  const Shape sizes = op.either("split", 1).value_or(even);
  const auto fits = [&](std::int64_t size) { return size >= 0 && size <= extent; };
  if (std::ssize(sizes) != count || !std::ranges::all_of(sizes, fits) ||
      std::reduce(sizes.begin(), sizes.end()) != extent)
    throw value_error("{} cannot be cut into the {} parts {}", extent, count, bracketed(sizes));
  std::vector<Tensor*> parts;
  Shape shape = op[0].shape;
  Shape starts(shape.size(), 0);
  for (const std::int64_t size : sizes) {
    shape[axis] = size;
    parts.push_back(&strided(op, shape, starts, Shape(shape.size(), 1)));
    starts[axis] += size;
  }
  return parts;
}

Tensor& indices_of(const Operator& op) {
  if (!is_integer(op[1].dtype)) throw type_error("its indices are {}, but must be integers", name_of(op[1].dtype));
  return op[1];
}

template <typename Items>
Items spliced(const Items& items, int first, int last, const Items& others) {
  Items result(items.begin(), items.begin() + first);
  result.insert(result.end(), others.begin(), others.end());
  result.insert(result.end(), items.begin() + last, items.end());
  return result;
}

Results gather(Operator& op) {
  const int axis = op.axis(0);
  const int end = axis + indices_of(op).rank();
  op.check_indices(1, {op[0].shape[axis]});
  return op.graph.compute(op[0].dtype, spliced(op[0].shape, axis, axis + 1, op[1].shape), [&](const Exprs& index) {
    const Expr position = op[1]({index.begin() + axis, index.begin() + end});
    return op[0](spliced(index, axis, end, {checked(position, op[0].shape[axis])}));
  });
}

Results gather_elements(Operator& op) {
  const int axis = op.axis(0);
  for (int i = 0; i < op[0].rank(); ++i) {
    if (indices_of(op).rank() != op[0].rank() || (i != axis && op[1].shape[i] > op[0].shape[i]))
      throw value_error("indices of shape {} do not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  }
  op.check_indices(1, {op[0].shape[axis]});
  return op.graph.compute(op[0].dtype, op[1].shape, [&](const Exprs& index) {
    return op[0](spliced(index, axis, axis + 1, {checked(op[1](index), op[0].shape[axis])}));
  });
}

Results gather_slices(Operator& op) {
  const std::int64_t batch = op.integer("batch_dims", 0);
  const int outer = indices_of(op).rank() - 1;
  if (batch < 0 || batch > outer || batch + op[1].shape.back() > op[0].rank() ||
      !std::equal(op[1].shape.begin(), op[1].shape.begin() + batch, op[0].shape.begin()))
    throw value_error("indices of shape {} do not fit {}", bracketed(op[1].shape), bracketed(op[0].shape));
  const auto named = static_cast<int>(op[1].shape.back());
  op.check_indices(1, {op[0].shape.begin() + batch, op[0].shape.begin() + batch + named});
  const Shape shape = spliced(op[0].shape, 0, batch + named, {op[1].shape.begin(), op[1].shape.end() - 1});
  return op.graph.compute(op[0].dtype, shape, [&](const Exprs& index) {
    Exprs picked;
    for (int i = 0; i < named; ++i)
      picked.push_back(checked(op[1](spliced(index, outer, std::ssize(index), {whole(i)})), op[0].shape[batch + i]));
    return op[0](spliced(index, batch, outer, picked));
  });
}

Expr padded_index(const Expr& at, std::int64_t extent, std::string_view mode) {
  if (mode == "wrap") return remainder(at, extent);
  if (mode != "reflect" || extent == 1) return clamped(at, extent);
  const Expr turn = remainder(at, 2 * extent - 2);
  return clamped(clamped(turn, extent) * 2 - turn, extent);
}

// A negative pad cuts, before the others are added.
Results pad(Operator& op) {
  const Shape axes = op.has(3) ? op.integers(3) : first_axes(op[0].rank());
  const Shape pads = op.either("pads", 1).value_or(Shape{});
  const std::string mode = op.word("mode", "constant");
  if (pads.size() != 2 * axes.size()) throw value_error("the pads {} do not fit {} axes", bracketed(pads), axes.size());
  axes_among(op[0].rank(), axes);
  Shape shape = op[0].shape;
  Shape kept = shape;
  Shape cut(shape.size());
  Shape added(shape.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = axis_among(op[0].rank(), axes[i]);
    const std::int64_t before = std::clamp(pads[i], -farthest, farthest);
    const std::int64_t after = std::clamp(pads[axes.size() + i], -farthest, farthest);
    (before < 0 ? cut : added)[axis] = std::abs(before);
    kept[axis] = std::max<std::int64_t>(kept[axis] - cut[axis] + std::min<std::int64_t>(after, 0), 0);
    shape[axis] += before + after;
  }
  Tensor& x = strided(op, kept, cut, Shape(shape.size(), 1));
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
  const Shape diagonal = op.has(1) ? op.integers(1) : Shape{0};
  if (op[0].rank() < 2 || diagonal.size() != 1) throw value_error("it takes matrices, and one diagonal");
  return op.graph.compute(op[0].dtype, op[0].shape, [&](const Exprs& index) {
    const Expr above = index.back() - index.end()[-2] - whole(std::clamp(diagonal[0], -farthest, farthest));
    const Expr distance = op.integer("upper", 1) != 0 ? above : above * -1;
    return select(inside(distance, std::max<std::int64_t>(distance->high, 0) + 1), op[0](index),
                  number(0, value_type(op[0].dtype)));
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
      {"Trilu", "upper", triangle},
  };
}

}  // namespace bitlathe::graph::onnx
