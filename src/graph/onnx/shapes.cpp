// Constants, shapes, and the operators that change a shape.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/types/array_view.hpp"
#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

Tensor& list(Operator& op, const Shape& values) { return op.graph.constant(values, {std::ssize(values)}); }

Results constant(Operator& op) {
  if (op.node.attributes.size() != 1) throw value_error("it must have one value");
  const auto& [name, value] = *op.node.attributes.begin();
  if (value.tensor) return constant_from(op.graph, *value.tensor, op.node.outputs[0]);
  const bool is_real = name.starts_with("value_float");
  const std::int64_t count = is_real ? std::ssize(value.reals) : std::ssize(value.integers);
  if (!name.ends_with('s') && count != 1) throw value_error("it must have one value");
  const Shape shape = name.ends_with('s') ? Shape{count} : Shape{};
  if (!is_real) return op.graph.constant(value.integers, shape);
  const Array array = host_array(DType::float32, shape);
  std::ranges::copy(value.reals, static_cast<float*>(array.view.data));
  return op.graph.constant(array, {});
}

Results filled(Operator& op) {
  const Attribute* given = op.find("value");
  if (given == nullptr) return op.graph.compute(DType::float32, op.integers(0), [](const Exprs&) { return whole(0); });
  if (!given->tensor) throw value_error("its value must be a tensor");
  Tensor& value = op.graph.reshape(constant_from(op.graph, *given->tensor, op.node.outputs[0]), {});
  return op.graph.compute(value.dtype, op.integers(0), [&](const Exprs&) { return value({}); });
}

Results range(Operator& op) {
  Exprs ends;
  for (const int position : {0, 1, 2}) {
    if (op[position].count() != 1) throw value_error("its input {} must be one number", position);
    ends.push_back(op.values(position)[0]);
  }
  const double count = std::ceil((*known_number(ends[1]) - *known_number(ends[0])) / *known_number(ends[2]));
  if (!(std::abs(count) < 0x1p50)) throw value_error("it has no end");
  return op.graph.compute(op[0].dtype, {std::max<std::int64_t>(std::llround(count), 0)},
                          [&](const Exprs& index) { return cast(index[0], ends[0]->dtype) * ends[2] + ends[0]; });
}

Results shape(Operator& op) {
  const std::int64_t rank = op[0].rank();
  const auto bound = [&](std::int64_t at) { return std::clamp<std::int64_t>(at < 0 ? at + rank : at, 0, rank); };
  const std::int64_t start = bound(op.integer("start", 0));
  return list(op, {op[0].shape.begin() + start, op[0].shape.begin() + std::max(start, bound(op.integer("end", rank)))});
}

Results reshape(Operator& op) {
  Shape shape = op.integers(1);
  std::int64_t known = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0 && op.integer("allowzero", 0) == 0 && i < op[0].shape.size()) shape[i] = op[0].shape[i];
    if (shape[i] != -1) known = product(known, shape[i]);
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end() && known > 0 && op[0].count() % known == 0)
    *open = op[0].count() / known;
  if (std::ranges::count(shape, -1) > 0)
    throw value_error("the shape {} cannot become {}", bracketed(op[0].shape), bracketed(shape));
  return op.graph.reshape(op[0], shape);
}

Results flatten(Operator& op) {
  const Shape& shape = op[0].shape;
  const auto middle = shape.begin() + (op.integer("axis", 1) == op[0].rank() ? op[0].rank() : op.axis(1));
  return op.graph.reshape(op[0], {element_count({shape.begin(), middle}), element_count({middle, shape.end()})});
}

Results squeeze(Operator& op) {
  const std::optional<Shape> axes = op.either("axes", 1);
  const std::vector<bool> chosen = axes_among(op[0].rank(), axes.value_or(Shape{}));
  Shape shape;
  for (int i = 0; i < op[0].rank(); ++i) {
    if (chosen[i] && op[0].shape[i] != 1)
      throw value_error("axis {} of {} cannot be dropped", i, bracketed(op[0].shape));
    if (axes ? !chosen[i] : op[0].shape[i] != 1) shape.push_back(op[0].shape[i]);
  }
  return op.graph.reshape(op[0], shape);
}

Results unsqueeze(Operator& op) {
  const Shape axes = op.either("axes", 1).value_or(Shape{});
  Shape shape;
  auto next = op[0].shape.begin();
  for (const bool is_new : axes_among(op[0].rank() + std::ssize(axes), axes)) shape.push_back(is_new ? 1 : *next++);
  return op.graph.reshape(op[0], shape);
}

Results transpose(Operator& op) {
  Shape reversed(op[0].rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Shape order = op.integers("perm", reversed);
  if (!std::ranges::is_permutation(order, reversed))
    throw value_error("{} is no order of {} axes", bracketed(order), op[0].rank());
  Shape shape;
  for (const std::int64_t axis : order) shape.push_back(op[0].shape[axis]);
  return op.graph.compute(op[0].dtype, shape, [&](const Exprs& index) {
    Exprs source(index.size());
    for (std::size_t i = 0; i < index.size(); ++i) source[order[i]] = index[i];
    return op[0](source);
  });
}

Results expand(Operator& op) {
  return op.graph.compute(op[0].dtype, broadcast_shape(op[0].shape, op.integers(1)),
                          [&](const Exprs& index) { return broadcast_load(op[0], index); });
}

Results tile(Operator& op) {
  Shape shape = op.integers(1);
  if (std::ssize(shape) != op[0].rank())
    throw value_error("{} cannot repeat {}", bracketed(shape), bracketed(op[0].shape));
  std::ranges::transform(shape, op[0].shape, shape.begin(), product);
  return op.graph.compute(op[0].dtype, shape, [&](Exprs index) {
    std::ranges::transform(index, op[0].shape, index.begin(), remainder);
    return op[0](index);
  });
}

}  // namespace

std::vector<Rule> shape_rules() {
  return {
      {"Constant", "value value_float value_floats value_int value_ints", constant},
      {"ConstantOfShape", "value", filled},
      {"Range", "stash_type=1", range},
      {"Shape", "start end", shape},
      {"Size", "", [](Operator& op) -> Results { return op.graph.constant(Shape{op[0].count()}, Shape{}); }},
      {"Reshape", "allowzero", reshape},
      {"Flatten", "axis", flatten},
      {"Squeeze", "axes", squeeze},
      {"Unsqueeze", "axes", unsqueeze},
      {"Transpose", "perm", transpose},
      {"Expand", "", expand},
      {"Tile", "", tile},
      {"Concat", "axis", [](Operator& op) -> Results { return op.graph.join(op.all_inputs(), op.axis({})); }},
  };
}

}  // namespace bitlathe::graph::onnx
