// The upper level's primitives. What users call is written over them, in kernels/tiles/.
#include <algorithm>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using ir::OpCode;

Shape shape_of(const Elaborator& e, const Objects& extents) {
  Shape shape;
  for (const Object& extent : extents) shape.push_back(e.constant_integer(extent));
  return shape;
}

// As in NumPy: the last axes meet, and an extent of 1 stretches.
Shape broadcast_shape(const Elaborator& e, const Objects& operands) {
  Shape shape;
  for (const Object& operand : operands) {
    if (!operand.is<Tensor>()) continue;
    const Shape extents = shape_of(e, operand.get<Tensor>()->shape);
    const Shape before = shape;
    shape.insert(shape.begin(), std::max(extents.size(), shape.size()) - shape.size(), 1);
    for (std::ptrdiff_t back = 0; back < std::ssize(extents); ++back) {
      std::int64_t& extent = shape.rbegin()[back];
      if (extent != extents.rbegin()[back] && std::min(extent, extents.rbegin()[back]) > 1)
        throw e.error("tiles of the shapes {} and {} cannot be combined", bracketed(before), bracketed(extents));
      extent = std::max(extent, extents.rbegin()[back]);
    }
  }
  return shape;
}

ir::Value element_of(Elaborator& e, const Object& tile, const Objects& index) {
  const Objects& shape = tile.get<Tensor>()->shape;
  Objects at(index.end() - std::ssize(shape), index.end());
  for (std::size_t axis = 0; axis < at.size(); ++axis) at[axis] = shape[axis] == whole(1) ? whole(0) : at[axis];
  return e.locate(std::get<Shared<Tensor>>(tile.held), e.tuple(at)).get<Place>()->pointer;
}

Object fragment(Elaborator& e, Arguments& arguments) {
  const Object shape = arguments.next("shape");
  const Object dtype = arguments.next("dtype");
  if (!dtype.is<ir::Type>() || dtype.get<ir::Type>()->lanes > 1)
    throw e.error("a tile in registers has a type such as T.float32, not {}", e.describe(dtype));
  Object tile = e.allocate(ir::Space::fragment, shape, *dtype.get<ir::Type>());
  if (const Object layout = arguments.optional("layout").value_or(Object{}); !layout.is_none()) {
    const Layout& given = e.expect<Layout>(layout, "a layout");
    ir::Tile& facts = e.kernel.tile(tile.get<Tensor>()->pointer);
    if (e.target->family != Family::cpu) facts.spread = Spread::of(given, facts.shape, e.kernel.threads);
  }
  return tile;
}

Object parallel(Elaborator& e, Arguments& arguments) {
  const Objects extents = arguments.rest();
  const bool is_shape = extents.size() == 1 && extents[0].is<Tuple>();
  const Shape shape = shape_of(e, e.row_major(is_shape ? extents[0] : e.tuple(extents)).shape);
  return boxed(Domain{shape, !is_shape && shape.size() == 1});
}

Object pipelined(Elaborator& e, Arguments& arguments) {
  constexpr std::int64_t max_stages = 16;
  if (arguments.positional.size() > 2) throw e.error("a pipelined loop has no step; name its stages, as in stages=3");
  Range range = *make_range(e, arguments).get<Range>();
  if (range.begin.is<std::int64_t>() && range.end.is<std::int64_t>() &&
      e.binary("<", range.end, range.begin) == Object{true})
    throw e.error("this loop ends before it begins; name its stages, as in stages=3");
  const std::int64_t stages = e.constant_integer(arguments.optional("stages").value_or(whole(2)));
  if (stages < 1 || stages > max_stages) throw e.error("a loop has 1 to {} stages, not {}", max_stages, stages);
  range.stages = static_cast<int>(stages);
  return boxed(std::move(range));
}

Object map(Elaborator& e, Arguments& arguments) {
  const Object function = arguments.next("function");
  return e.map(arguments.rest(), [&](const Objects& numbers) { return e.call(function, numbers); });
}

// A window is on a parameter even if the kernel reached it through a part of that.
ir::Value side_of_copy(Elaborator& e, const Object& side, std::vector<ir::Value>& window) {
  const Place* place = side.get<Place>();
  const Tensor* tensor = place != nullptr ? place->tensor.get() : side.get<Tensor>();
  if (e.kernel.is_tile(tensor->pointer) && place == nullptr) return tensor->pointer;
  Objects start = place != nullptr ? place->index : Objects(tensor->shape.size(), whole(0));
  for (; tensor->whole; tensor = tensor->whole.get())
    start.insert(start.begin(), tensor->position.begin(), tensor->position.end());
  for (std::size_t axis = 0; axis < start.size(); ++axis) {
    for (const Object& number : {start[axis], tensor->shape[axis], tensor->strides[axis]})
      window.push_back(e.convert(number, {DType::int64}));
  }
  return tensor->pointer;
}

Object copy(Elaborator& e, Arguments& arguments) {
  e.need_whole_block();
  std::vector<ir::Value> window;
  const ir::Value source = side_of_copy(e, arguments.next("source"), window);
  const ir::Value target = side_of_copy(e, arguments.next("target"), window);
  const Object given = arguments.next("fill");
  const ir::Type type = e.builder.type(target).scalar();
  const ir::Value fill = given == whole(0) ? e.builder.constant(type.dtype, 0) : e.convert(given, type);
  window.insert(window.begin(), {source, target, fill, e.builder.integer(DType::int32, 1)});
  const Shape shape =
      e.kernel.tile(e.kernel.is_tile(source) && window.size() > ir::copy_window ? source : target).shape;
  e.builder.emit({.code = OpCode::copy, .operands = window, .number = e.builder.domain(shape)});
  return {};
}

Object gemm(Elaborator& e, Arguments& arguments) {
  e.need_whole_block();
  ir::Op op{OpCode::gemm};
  for (const Object& operand : arguments.rest())
    op.operands.push_back(operand.is<Tensor>() ? operand.get<Tensor>()->pointer : e.value_of(operand));
  op.number = e.builder.domain(e.kernel.tile(op.operands[ir::gemm_accumulator]).shape);
  e.builder.emit(std::move(op));
  return {};
}

Object decode(Elaborator& e, Arguments& arguments) {
  e.need_whole_block();
  ir::Op op{.code = OpCode::decode, .text = arguments.next("format").get<Format>()->name};
  for (const Object& tile : arguments.rest()) op.operands.push_back(tile.get<Tensor>()->pointer);
  op.number = e.builder.domain(e.kernel.tile(op.operands[1]).shape);
  e.builder.emit(std::move(op));
  return {};
}

// The same memory with the axes in another order. None adds one of extent 1.
Object permuted(Elaborator& e, Arguments& arguments) {
  const Tensor tensor = *arguments.next("tensor").get<Tensor>();
  Tensor result{tensor.name, tensor.pointer, {}, {}};
  for (const Object& axis : e.items_of(arguments.next("axes"))) {
    result.shape.push_back(axis.is_none() ? whole(1) : tensor.shape.at(e.constant_integer(axis)));
    result.strides.push_back(axis.is_none() ? whole(0) : tensor.strides.at(e.constant_integer(axis)));
  }
  return boxed(std::move(result));
}

// Gives a tile's entry of `dense_shapes`, or else its shape. A second argument sets that.
Object dense_shape(Elaborator& e, Arguments& arguments) {
  const Tensor tile = *arguments.next("tile").get<Tensor>();
  if (const std::optional<Object> shape = arguments.optional("shape"); shape && e.items_of(*shape) != tile.shape)
    e.dense_shapes[tile.pointer] = shape_of(e, e.items_of(*shape));
  const auto found = e.dense_shapes.find(tile.pointer);
  return found == e.dense_shapes.end() ? e.tuple(tile.shape) : e.integers(found->second);
}

// Of a result of that shape, unless an operand is an ordinary tile.
std::optional<Shape> dense_shape_of(const Elaborator& e, const Objects& operands, const Shape& shape) {
  Shape dense = shape;
  for (const Object& operand : operands) {
    if (!operand.is<Tensor>()) continue;
    const auto found = e.dense_shapes.find(operand.get<Tensor>()->pointer);
    if (found == e.dense_shapes.end()) return std::nullopt;
    for (std::ptrdiff_t back = 0; back < std::ssize(found->second); ++back) {
      if (dense.rbegin()[back] == 1) dense.rbegin()[back] = found->second.rbegin()[back];
    }
  }
  return dense == shape ? std::nullopt : std::optional(dense);
}

Object reduce(Elaborator& e, Arguments& arguments) {
  e.need_whole_block();
  const ir::Value source = arguments.next("source").get<Tensor>()->pointer;
  const ir::Value target = arguments.next("target").get<Tensor>()->pointer;
  const Object combine = arguments.next("combine");
  const ir::Type type = e.builder.type(source).scalar();
  ir::Op op{.code = OpCode::reduce,
            .operands = {source, target, e.convert(arguments.next("identity"), type)},
            .number = e.builder.domain(e.kernel.tile(source).shape),
            .regions = {{.arguments = {e.builder.fresh(type), e.builder.fresh(type)}, .ops = {}}}};
  ir::Region& region = op.regions[0];
  e.for_one_element(region, [&] {
    region.yields = {e.coerce(e.call(combine, {{region.arguments[0]}, {region.arguments[1]}}), type)};
  });
  e.builder.emit(std::move(op));
  return {};
}

// per_thread(function, axes, tiles...) gives the fragments that spread. `function` gets a thread's cells of those, and
// the shared tiles whole.
Object per_thread(Elaborator& e, Arguments& arguments) {
  const Object function = arguments.next("function");
  const Spread spread = *e.spread_from(arguments.next("axes"));
  ir::Op op{.code = OpCode::per_thread, .regions = {{}}};
  Objects parts;
  for (const Object& given : arguments.rest()) {
    const Tensor& tile = *given.get<Tensor>();
    const ir::Type type = e.builder.type(tile.pointer);
    const bool is_fragment = e.is_fragment(given);
    if (is_fragment) e.kernel.tile(tile.pointer).spread = spread;
    Tensor part = is_fragment ? e.row_major(whole(spread.local_count())) : tile;
    part.pointer = e.builder.fresh(is_fragment ? type.in(ir::Space::local) : type);
    op.operands.push_back(tile.pointer);
    op.regions[0].arguments.push_back(part.pointer);
    parts.push_back(boxed(std::move(part)));
  }
  op.number = e.builder.domain(e.kernel.tile(op.operands[0]).shape);
  e.for_one_element(op.regions[0], [&] { e.call(function, parts); });
  e.builder.emit(std::move(op));
  return {};
}

// What the passes can lay out is a "fragment" or "shared". A part of those, or a thread's own array, is a "view".
Object tile_kind(Elaborator& e, Arguments& arguments) {
  const Object object = arguments.next("object");
  const Place* place = object.get<Place>();
  const Tensor* tensor = place != nullptr ? place->tensor.get() : object.get<Tensor>();
  if (tensor == nullptr) return {};
  const ir::Type type = e.builder.type(tensor->pointer);
  if (type.lanes > 1) return {};
  if (type.space == ir::Space::global) return {std::string("global")};
  if (place != nullptr || !e.kernel.is_tile(tensor->pointer)) return {std::string("view")};
  return {std::string(type.space == ir::Space::shared ? "shared" : "fragment")};
}

// A CPU's compiler is left to its own judgement. An OpenCL runtime for one takes minutes over unrolled tiles.
void add_range(Scope& scope, const std::string& name, ir::Unrolling unrolling) {
  add_builtin(scope, name, [unrolling](Elaborator& e, Arguments& arguments) {
    Range range = *make_range(e, arguments).get<Range>();
    const bool is_left =
        e.target->family == Family::cpu || (e.target->has("on_cpu") && unrolling == ir::Unrolling::full);
    if (!is_left) range.unrolling = unrolling;
    return boxed(std::move(range));
  });
}

}  // namespace

bool Elaborator::is_fragment(const Object& object) const {
  return object.is<Tensor>() && builder.type(object.get<Tensor>()->pointer).space == ir::Space::fragment;
}

std::optional<Spread> Elaborator::spread_from(const Object& axes) {
  if (axes.is_none()) return std::nullopt;
  std::vector<Spread::Axis> all;
  for (const Object& digits : items_of(axes)) {
    all.emplace_back();
    for (const Object& digit : items_of(digits))
      all.back().push_back({constant_integer(items_of(digit)[0]), constant_integer(items_of(digit)[1])});
  }
  return Spread(all);
}

void Elaborator::need_whole_block() const {
  if (!in_grid()) throw error("tiles can only be used inside `with T.grid(...)`");
  if (in_element_ || instruction_ != nullptr)
    throw error("this works on whole tiles, so it cannot be done for one element of T.parallel, or in an instruction");
}

void Elaborator::for_one_element(ir::Region& region, const std::function<void()>& fill) {
  need_whole_block();
  in_element_ = true;
  builder.extend(region, fill);
  in_element_ = false;
}

// An axis of extent 1 has the index 0, so that it matches any tile's.
ir::Op Elaborator::parallel(const Shape& shape, const std::function<void(const Objects&)>& fill) {
  ir::Op loop{.code = OpCode::parallel, .number = builder.domain(shape), .regions = {{}}};
  Objects index;
  for (const std::int64_t extent : shape) {
    loop.regions[0].arguments.push_back(builder.fresh({DType::int32}));
    index.push_back(extent == 1 ? whole(0) : Object{loop.regions[0].arguments.back()});
  }
  for_one_element(loop.regions[0], [&] { fill(index); });
  return loop;
}

Object Elaborator::map(Objects operands, const std::function<Object(const Objects&)>& function) {
  if (std::ranges::none_of(operands, &Object::is<Tensor>)) return function(operands);
  for (Object& operand : operands) {
    if (operand.is<Tensor>() && !is_fragment(operand)) operand = call_library("operations", "_in_registers", {operand});
  }
  const Shape shape = broadcast_shape(*this, operands);
  const std::optional<Shape> dense = dense_shape_of(*this, operands, shape);
  Objects index;
  Object number;
  ir::Op loop = parallel(shape, [&](const Objects& given) {
    index = given;
    for (Object& operand : operands) {
      if (operand.is<Tensor>()) operand = {builder.load(element_of(*this, operand, index))};
    }
    number = function(operands);
  });
  Object result;
  if (!number.is_none()) {
    if (type_of(number).lanes > 1) throw error("an element must be one number, not {}", describe(number));
    result = allocate(ir::Space::fragment, integers(shape), type_of(number));
    if (dense) dense_shapes[result.get<Tensor>()->pointer] = *dense;
    for_one_element(loop.regions[0], [&] { builder.store(element_of(*this, result, index), value_of(number)); });
  }
  builder.emit(std::move(loop));
  return result;
}

void add_tiles(Scope& scope) {
  add_builtin(scope, "fragment", fragment);
  add_builtin(scope, "parallel", parallel);
  add_builtin(scope, "pipelined", pipelined);
  add_builtin(scope, "map", map);
}

void add_tile_primitives(Scope& scope) {
  add_builtin(scope, "emit_copy", copy);
  add_builtin(scope, "emit_gemm", gemm);
  add_builtin(scope, "emit_reduce", reduce);
  add_builtin(scope, "emit_decode", decode);
  add_builtin(scope, "per_thread", per_thread);
  add_builtin(scope, "stride_of",
              [](Elaborator& e, Arguments& arguments) { return whole(e.stride_of(arguments.next("index"))); });
  add_builtin(scope, "need_whole_block", [](Elaborator& e, Arguments&) {
    e.need_whole_block();
    return Object{};
  });
  add_builtin(scope, "permuted", permuted);
  add_builtin(scope, "dense_shape", dense_shape);
  add_builtin(scope, "is_instance", [](Elaborator&, Arguments& arguments) {
    const Scope* instance = arguments.next("object").scope();
    const Scope* type = arguments.next("type").scope();
    return Object{instance != nullptr && instance->parent == type};
  });
  add_builtin(scope, "kind_of", tile_kind);
  add_builtin(scope, "is_number", [](Elaborator& e, Arguments& arguments) {
    const Object object = arguments.next("object");
    return Object{object.is_number() && e.type_of(object).lanes == 1};
  });
  add_builtin(scope, "is_constant",
              [](Elaborator&, Arguments& arguments) { return Object{arguments.next("object").is_constant_number()}; });
  add_builtin(scope, "is_format",
              [](Elaborator&, Arguments& arguments) { return Object{arguments.next("object").is<Format>()}; });
  add_builtin(scope, "typed",
              [](Elaborator& e, Arguments& arguments) { return Object{e.value_of(arguments.next("number"))}; });
  add_range(scope, "unrolled", ir::Unrolling::full);
  add_range(scope, "rolled", ir::Unrolling::never);
}

}  // namespace bitlathe::lang
