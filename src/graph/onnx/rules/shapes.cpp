// Constants, shapes, and the operators that change a shape.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/types/array_view.hpp"
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

Results constant(Operator& op) {
  if (op.node.attributes.size() != 1) throw value_error("it must have one value");
  const auto& [name, value] = *op.node.attributes.begin();
  if (value.tensor) return constant_from(op.graph, *value.tensor, op.node.outputs[0]);
  const bool is_real = name.starts_with("value_float");
  const std::int64_t count = is_real ? std::ssize(value.reals) : std::ssize(value.integers);
  if (!name.ends_with('s') && count != 1) throw value_error("it must have one value");
  const Shape shape = name.ends_with('s') ? Shape{count} : Shape{};
  const Array array = host_array(is_real ? DType::float32 : DType::int64, shape);
  if (is_real) std::ranges::copy(value.reals, static_cast<float*>(array.view.data));
  if (!is_real) std::ranges::copy(value.integers, static_cast<std::int64_t*>(array.view.data));
  return op.graph.constant(array, {});
}

Results filled(Operator& op) {
  const Attribute* given = op.find("value");
  if (given == nullptr) return op.graph.compute(DType::float32, op.sizes(0), [](const Exprs&) { return whole(0); });
  if (!given->tensor) throw value_error("its value must be a tensor");
  Tensor& value = op.graph.reshape(constant_from(op.graph, *given->tensor, op.node.outputs[0]), {});
  return op.graph.compute(value.dtype, op.sizes(0), [&](const Exprs&) { return value({}); });
}

Results range(Operator& op) {
  Exprs ends;
  for (const int position : {0, 1, 2}) ends.push_back(op.value(position));
  Size count;
  if (is_integer(op[0].dtype)) {
    if (as_size(ends[2]) == 0) throw value_error("it has no end");
    count = -as_size(call(Function::floor_divide, cast(ends[0], DType::int64) - cast(ends[1], DType::int64),
                          whole(as_size(ends[2]))));
  } else {
    const auto wide = [&](int i) { return cast(ends[i], DType::float64); };
    const Expr steps = (wide(1) - wide(0)) / wide(2);
    if (!(std::abs(known_number(steps).value_or(0)) < 0x1p50)) throw value_error("it has no end");
    const Expr below = cast(steps, DType::int64);
    count = as_size(below + cast(less(cast(below, DType::float64), steps), DType::int64));
  }
  return op.graph.compute(op[0].dtype, {std::max<Size>(count, 0)},
                          [&](const Exprs& index) { return cast(index[0], ends[0]->dtype) * ends[2] + ends[0]; });
}

Results shape(Operator& op) {
  const std::int64_t rank = op[0].rank();
  const auto bound = [&](std::int64_t at) { return std::clamp<std::int64_t>(at < 0 ? at + rank : at, 0, rank); };
  const std::int64_t start = bound(op.integer("start", 0));
  return op.list({op[0].shape.begin() + start, op[0].shape.begin() + std::max(start, bound(op.integer("end", rank)))});
}

Results reshape(Operator& op) {
  Sizes shape = op.sizes(1);
  Size known = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0 && op.integer("allowzero", 0) == 0 && i < op[0].shape.size()) shape[i] = op[0].shape[i];
    if (shape[i] != -1) known *= shape[i];
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end() && known > 0 && op[0].count() % known == 0)
    *open = op[0].count() / known;
  if (std::ranges::count(shape, -1) > 0)
    throw value_error("the shape {} cannot become {}", bracketed(op[0].shape), bracketed(shape));
  return op.graph.reshape(op[0], shape);
}

Results flatten(Operator& op) {
  const Sizes& shape = op[0].shape;
  const auto middle = shape.begin() + (op.integer("axis", 1) == op[0].rank() ? op[0].rank() : op.axis(1));
  return op.graph.reshape(op[0], {count_of(Sizes(shape.begin(), middle)), count_of(Sizes(middle, shape.end()))});
}

Results squeeze(Operator& op) {
  const std::optional<Sizes> axes = op.either("axes", 1);
  const std::vector<bool> chosen = axes_among(op[0].rank(), pinned(axes.value_or(Sizes{})));
  Sizes shape;
  for (int i = 0; i < op[0].rank(); ++i) {
    if (chosen[i] && op[0].shape[i] != 1)
      throw value_error("axis {} of {} cannot be dropped", i, bracketed(op[0].shape));
    if (axes ? !chosen[i] : op[0].shape[i] != 1) shape.push_back(op[0].shape[i]);
  }
  return op.graph.reshape(op[0], shape);
}

Results unsqueeze(Operator& op) {
  const Shape axes = pinned(op.either("axes", 1).value_or(Sizes{}));
  Sizes shape;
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
  Sizes shape;
  for (const std::int64_t axis : order) shape.push_back(op[0].shape[axis]);
  return op.graph.compute(op[0].dtype, shape, [&](const Exprs& index) {
    Exprs source(index.size());
    for (std::size_t i = 0; i < index.size(); ++i) source[order[i]] = index[i];
    return op[0](source);
  });
}

Results expand(Operator& op) {
  return op.graph.compute(op[0].dtype, broadcast_shape(op[0].shape, op.sizes(1)),
                          [&](const Exprs& index) { return broadcast_load(op[0], index); });
}

Results tile(Operator& op) {
  Sizes shape = op.sizes(1);
  if (std::ssize(shape) != op[0].rank())
    throw value_error("{} cannot repeat {}", bracketed(shape), bracketed(op[0].shape));
  std::ranges::transform(shape, op[0].shape, shape.begin(), std::multiplies());
  return op.graph.compute(op[0].dtype, shape, [&](Exprs index) {
    std::ranges::transform(index, op[0].shape, index.begin(), remainder);
    return op[0](index);
  });
}

Tensor& with_blocks_moved(Operator& op, bool to_space) {
  op.need_rank(0, 4);
  const std::int64_t block = op.integer("blocksize");
  const Sizes& x = op[0].shape;
  if (block < 1 || (to_space ? x[1] % (Size(block) * block) != 0 : x[2] % block != 0 || x[3] % block != 0))
    throw value_error("{} cannot be cut into blocks of {}", bracketed(x), block);
  const Size area = Size(block) * block;
  const bool has_depth_last = op.word("mode", "DCR") == "DCR";
  const Size depth = to_space ? x[1] / area : x[1];
  const Sizes parts = has_depth_last ? Sizes{area, depth} : Sizes{depth, area};
  const Sizes shape =
      to_space ? Sizes{x[0], depth, x[2] * block, x[3] * block} : Sizes{x[0], depth * area, x[2] / block, x[3] / block};
  return op.graph.compute(op[0].dtype, shape, [&](const Exprs& at) {
    if (to_space) {
      const Expr cell = remainder(at[2], block) * whole(block) + remainder(at[3], block);
      const Expr channel = flat(has_depth_last ? Exprs{cell, at[1]} : Exprs{at[1], cell}, parts);
      return op[0]({at[0], channel, quotient(at[2], block), quotient(at[3], block)});
    }
    const Exprs cut = digits(at[1], parts);
    const Exprs cell = digits(cut[has_depth_last ? 0 : 1], {block, block});
    return op[0]({at[0], cut[has_depth_last ? 1 : 0], at[2] * whole(block) + cell[0], at[3] * whole(block) + cell[1]});
  });
}

Results eye(Operator& op) {
  op.need_rank(0, 2);
  const DType dtype = op.find("dtype") != nullptr ? type_numbered(op.integer("dtype")).dtype : op[0].dtype;
  return op.graph.compute(dtype, op[0].shape,
                          [&](const Exprs& at) { return is_equal(at[1] - at[0], whole(op.integer("k", 0))); });
}

Results one_hot(Operator& op) {
  const int axis = axis_among(op[0].rank() + 1, op.integer("axis", -1));
  const Size depth = op.size(1);
  op.need_shape(2, {2});
  return op.graph.compute(op[2].dtype, spliced(op[0].shape, axis, axis, {depth}), [&](const Exprs& index) {
    const Expr hot = wide(op[0](spliced(index, axis, axis + 1)));
    return select(is_equal(hot, index[axis]) | is_equal(hot, index[axis] - whole(depth)), op[2]({whole(1)}),
                  op[2]({whole(0)}));
  });
}

}  // namespace

std::vector<Rule> shape_rules() {
  return {
      {"Constant", "value value_float value_floats value_int value_ints", constant},
      {"ConstantOfShape", "value", filled},
      {"Range", "stash_type=1", range},
      {"Shape", "start end", shape},
      {"Size", "", [](Operator& op) -> Results { return op.graph.listed(Sizes{op[0].count()}, Sizes{}); }},
      {"Reshape", "allowzero", reshape},
      {"Flatten", "axis", flatten},
      {"Squeeze", "axes", squeeze},
      {"Unsqueeze", "axes", unsqueeze},
      {"Transpose", "perm", transpose},
      {"Expand", "", expand},
      {"Tile", "", tile},
      {"DepthToSpace", "blocksize mode=DCR|CRD", [](Operator& op) -> Results { return with_blocks_moved(op, true); }},
      {"SpaceToDepth", "blocksize mode=DCR|CRD", [](Operator& op) -> Results { return with_blocks_moved(op, false); }},
      {"EyeLike", "dtype k", eye},
      {"OneHot", "axis", one_hot},
      {"Concat", "axis", [](Operator& op) -> Results { return op.graph.join(op.all_inputs(), op.axis({})); }},
  };
}

}  // namespace bitlathe::graph::onnx
