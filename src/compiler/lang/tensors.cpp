// From indices to addresses.
#include <span>

#include "base/layout/banks.hpp"
#include "base/types/dtype.hpp"
#include "compiler/ir/arithmetic.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {

Tensor Elaborator::row_major(const Object& shape) {
  constexpr std::int64_t max_elements = 1 << 30;
  Tensor tensor{"", {}, shape.is<Tuple>() ? items_of(shape) : Objects{shape}, {}};
  if (tensor.shape.empty()) throw error("a tile needs at least one axis");
  std::int64_t count = 1;
  tensor.strides.resize(tensor.shape.size());
  for (std::size_t axis = tensor.shape.size(); axis-- > 0;) {
    if (tensor.shape[axis].is<ir::Value>())
      throw error("a tile's shape must be known while compiling, but this is {}", describe(shape));
    const std::int64_t extent = constant_integer(tensor.shape[axis]);
    if (extent < 1 || extent > max_elements / count) throw error("a tile cannot have the shape {}", describe(shape));
    tensor.strides[axis] = whole(count);
    count *= extent;
  }
  return tensor;
}

Object Elaborator::allocate(ir::Space space, const Object& shape, ir::Type element, std::optional<bool> swizzled) {
  if (!in_grid()) throw error("memory can only be allocated inside `with T.grid(...)`");
  if (space == ir::Space::fragment) need_whole_block();
  Tensor tensor = row_major(shape);
  if (swizzled == true) {
    if (tensor.shape.size() < 2) throw error("a swizzled tile needs two axes, but has the shape {}", describe(shape));
    tensor.swizzle = std::make_shared<Layout>(bitlathe::swizzled(
        constant_integer(tensor.shape.end()[-2]), constant_integer(tensor.shape.back()), element.size()));
  }
  ir::Tile tile{.shape = {}, .plain = swizzled.has_value()};
  for (const Object& extent : tensor.shape) tile.shape.push_back(constant_integer(extent));
  const bool may_be_laid_out = space != ir::Space::local && !tensor.swizzle && element.lanes == 1;
  tensor.pointer = may_be_laid_out ? builder.allocate(element.in(space), std::move(tile))
                                   : builder.allocate(element.in(space), tile.count());
  return boxed(std::move(tensor));
}

Object Elaborator::locate(const Shared<Tensor>& tensor, const Object& index) {
  const Objects indices = index.is<Tuple>() ? items_of(index) : Objects{index};
  const auto given = std::ssize(indices);
  const auto rank = std::ssize(tensor->shape);
  if (given > rank) throw error("{} has {} axes but is given {} indices", tensor->name, rank, given);
  if (tensor->format && given < rank) return unpacked(locate(tensor->bytes, index), tensor->format);
  const bool is_spread = builder.type(tensor->pointer).space == ir::Space::fragment;
  if (is_spread && given < rank) throw error("a tile in registers takes all of its {} indices, not {}", rank, given);
  const auto strided = tensor->swizzle ? rank - 2 : rank;
  if (given == strided + 1) throw error("{} is swizzled, so its last two indices go together", tensor->name);
  Object offset = whole(0);
  ir::Op element{ir::OpCode::element, {tensor->pointer}};
  const bool is_element = kernel.is_tile(tensor->pointer) && given == rank && (is_spread || in_element_);
  for (std::int64_t axis = 0; axis < given; ++axis) {
    if (indices[axis].is<Tensor>())
      throw error("an index is one number; for a tile of them, use T.gather or T.scatter");
    const ir::Type type = type_of(indices[axis]);
    if (type.lanes > 1 || !is_integer(type.dtype))
      throw error("an index must be a whole number, not {}", describe(indices[axis]));
    const auto* known = indices[axis].get<std::int64_t>();
    const auto* extent = tensor->shape[axis].get<std::int64_t>();
    if (known != nullptr && (*known < 0 || (extent != nullptr && *known >= *extent))) {
      throw error("the index {} lies outside axis {} of {}", *known, axis, tensor->name);
    }
    const DType wide = ir::fits(type.dtype, std::int64_t{1} << 31) ? DType::int64 : DType::int32;
    const Object position = known != nullptr ? indices[axis] : Object{convert(indices[axis], {wide})};
    if (is_element) element.operands.push_back(value_of(position));
    if (axis < strided && !is_element) offset = binary("+", offset, binary("*", position, tensor->strides[axis]));
  }
  if (tensor->format) return boxed(Place{tensor->pointer, tensor, indices});
  if (is_element) return boxed(Place{builder.emit(element, builder.type(tensor->pointer)), tensor, indices});
  if (given > strided) offset = binary("+", offset, apply(*tensor->swizzle, {indices.end() - 2, indices.end()})[0]);
  const bool is_part_of_tile = given < rank && kernel.is_tile(tensor->pointer);  // which must not pass for the whole
  const ir::Value pointer = is_part_of_tile ? builder.emit({ir::OpCode::offset, {tensor->pointer, value_of(offset)}},
                                                           builder.type(tensor->pointer))
                                            : builder.offset(tensor->pointer, value_of(offset));
  if (given == rank) return boxed(Place{pointer, tensor, indices});
  return boxed(Tensor{tensor->name,
                      pointer,
                      {tensor->shape.begin() + given, tensor->shape.end()},
                      {tensor->strides.begin() + given, tensor->strides.end()},
                      tensor->swizzle,
                      tensor,
                      indices});
}

Object Elaborator::window(const Tensor& tensor, const Node& index) {
  if (builder.type(tensor.pointer).space != ir::Space::global) {
    throw error(
        "a tile cannot be sliced; T.read(tile[i, j], shape) takes a part of one in shared memory, T.gather of "
        "any, and T.reshape adds an axis");
  }
  Objects start;
  Objects is_sliced;
  for (const Node& part : index.kind == Node::Kind::tuple ? std::span(index.children) : std::span(&index, 1)) {
    const bool is_slice = part.kind == Node::Kind::slice;
    if (is_slice && part[1].present())
      throw error("a window has a start and no end, as its tile has the shape: write T.read(x[0], (16,)) for x[0:16]");
    start.push_back(!is_slice ? evaluate(part) : part[0].present() ? evaluate(part[0]) : whole(0));
    is_sliced.push_back({is_slice});
  }
  if (start.size() != tensor.shape.size())
    throw error("{} has {} axes, and a window with slices names them all, not {}", tensor.name, tensor.shape.size(),
                start.size());
  const Tensor* outermost = &tensor;
  for (; outermost->whole; outermost = outermost->whole.get()) {
    start.insert(start.begin(), outermost->position.begin(), outermost->position.end());
    is_sliced.insert(is_sliced.begin(), outermost->position.size(), {false});
  }
  const Object base = boxed(Tensor(*outermost));
  return call_library(
      "windows", "Sliced",
      {tensor.format && !outermost->format ? unpacked(base, tensor.format) : base, tuple(start), tuple(is_sliced)});
}

ir::Value Elaborator::address(const Place& place, std::optional<ir::Type> as) {
  if (!in_grid()) throw error("a tensor's elements can only be used inside `with T.grid(...)`");
  const ir::Type stored = builder.type(place.pointer);
  if (place.tensor && place.tensor->format)
    throw error("elements of {} share bytes, so they can only be read, or written by T.copy", place.tensor->name);
  if (stored.space == ir::Space::fragment && !in_element_ && kernel.tile(place.tensor->pointer).count() > 1)
    throw error("a tile in registers is spread over the threads, so it can only be indexed inside T.parallel");
  if (target->simulated && place.tensor) {
    const auto check = [&](std::size_t axis, const Object& index) {
      builder.emit({.code = ir::OpCode::check_index,
                    .operands = {value_of(index), value_of(place.tensor->shape[axis])},
                    .number = static_cast<std::int64_t>(axis),
                    .text = place.tensor->name});
    };
    for (std::size_t axis = 0; axis < place.index.size(); ++axis) check(axis, place.index[axis]);
    if (as && as->size() > stored.size()) {
      check(place.index.size() - 1, binary("+", place.index.back(), whole(as->size() / stored.size() - 1)));
    }
  }
  return as ? builder.bitcast(place.pointer, as->in(stored.space)) : place.pointer;
}

// Layout::apply for indices that may be known only at run time. Bits that move together are moved as one field.
Objects Elaborator::apply(const Layout& layout, const Objects& index) {
  if (index.size() != layout.inputs().size()) {
    throw error("the layout {} takes {} indices, not {}", layout.to_string(), layout.inputs().size(), index.size());
  }
  Objects result(layout.outputs().size(), whole(0));
  for (int input = 0; input < std::ssize(index); ++input) {
    const Layout::Axis& axis = layout.inputs()[input];
    if (const auto* known = index[input].get<std::int64_t>();
        known != nullptr && (*known < 0 || *known >= axis.size())) {
      throw error("{} = {} lies outside the layout {}", axis.name, *known, layout.to_string());
    }
    for (std::size_t output = 0; output < result.size(); ++output) {
      std::map<int, std::int64_t> fields;  // how far bits move -> which do
      for (int bit = 0; bit < axis.bits; ++bit) {
        for (int to = 0; to < layout.outputs()[output].bits; ++to) {
          if ((layout.basis(input, bit)[output] >> to & 1) != 0) fields[to - bit] |= std::int64_t{1} << bit;
        }
      }
      for (const auto& [distance, mask] : fields) {
        const Object moved =
            binary(distance < 0 ? ">>" : "<<", binary("&", index[input], whole(mask)), whole(std::abs(distance)));
        result[output] = binary("^", result[output], moved);
      }
    }
  }
  for (const auto& [count, from, to] : layout.repeats()) {
    const Object high = binary("//", index[from.axis], whole(from.place << layout.inputs()[from.axis].bits));
    const Object step = whole(to.place << layout.outputs()[to.axis].bits);
    result[to.axis] = binary("+", result[to.axis], binary("*", binary("%", high, whole(count)), step));
  }
  return result;
}

}  // namespace bitlathe::lang
