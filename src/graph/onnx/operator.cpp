#include "graph/onnx/operator.hpp"

#include "graph/fold.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t most_values = 1 << 16;
constexpr std::int64_t most_by_content = 1024;  // bytes of a constant that is known by them, and not by its name

}  // namespace

Tensor& Operator::operator[](std::size_t position) const {
  if (!has(position)) throw value_error("its input {} is missing", position);
  return *inputs[position];
}

std::vector<Tensor*> Operator::all_inputs() const {
  std::vector<Tensor*> all;
  for (std::size_t i = 0; i < std::max<std::size_t>(inputs.size(), 1); ++i) all.push_back(&(*this)[i]);
  return all;
}

const Attribute* Operator::find(std::string_view name) const {
  const auto found = node.attributes.find(name);
  return found != node.attributes.end() ? &found->second : nullptr;
}

std::int64_t Operator::integer(std::string_view name, std::optional<std::int64_t> otherwise) const {
  const Shape given = integers(name, otherwise ? Shape{*otherwise} : Shape{});
  if (given.size() != 1) throw value_error("its attribute '{}' must be one integer", name);
  return given[0];
}

double Operator::real(std::string_view name, double otherwise) const {
  const Attribute* given = find(name);
  if (given != nullptr && given->reals.size() != 1) throw value_error("its attribute '{}' must be one float", name);
  return given != nullptr ? given->reals[0] : otherwise;
}

std::string Operator::word(std::string_view name, std::string_view otherwise) const {
  return find(name) != nullptr ? find(name)->word : std::string(otherwise);
}

Shape Operator::integers(std::string_view name, const Shape& otherwise) const {
  return find(name) != nullptr ? find(name)->integers : otherwise;
}

Exprs Operator::values(std::size_t position) const {
  Tensor& tensor = (*this)[position];
  if (tensor.count() > most_values)
    throw value_error("its input {} has the shape {}", position, bracketed(tensor.shape));
  if (!tensor.is_constant) throw NeedsValues{&tensor};
  Tensor& known =
      tensor.count() > 0 && tensor.body ? graph.constant(fold(tensor.body, tensor.shape, tensor.dtype), {}) : tensor;
  Exprs found;
  for (std::int64_t i = 0; i < tensor.count(); ++i) found.push_back(known(digits(whole(i), known.shape)));
  return found;
}

Shape Operator::integers(std::size_t position) const {
  if (!is_integer((*this)[position].dtype))
    throw type_error("its input {} is {}, but must hold integers", position, name_of((*this)[position].dtype));
  Shape found;
  for (const Expr& value : values(position)) found.push_back(*known_integer(value));
  return found;
}

std::optional<Shape> Operator::either(std::string_view name, std::size_t position) const {
  if (has(position)) return integers(position);
  return find(name) != nullptr ? std::optional(find(name)->integers) : std::nullopt;
}

int Operator::axis(std::optional<std::int64_t> otherwise) const {
  return axis_among((*this)[0].rank(), integer("axis", otherwise));
}

int axis_among(std::int64_t rank, std::int64_t axis) {
  if (axis < -rank || axis >= rank) throw value_error("there is no axis {} among {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<bool> axes_among(std::int64_t rank, const Shape& axes) {
  std::vector<bool> chosen(rank);
  for (const std::int64_t axis : axes) {
    if (chosen[axis_among(rank, axis)]) throw value_error("the axes {} name one twice", bracketed(axes));
    chosen[axis_among(rank, axis)] = true;
  }
  return chosen;
}

Expr packed_code(Tensor& bytes, Exprs row, const Expr& position, Type type) {
  row.push_back(quotient(position, 8 / type.bits));
  if (type.bits == 8) return bytes(row);
  return make({Kind::field, type.dtype, {bytes(row), remainder(position, 8 / type.bits) * type.bits}, {type.bits}});
}

Tensor& constant_from(Graph& graph, const Data& data, std::string_view identity) {
  const Type type = type_numbered(data.type);
  std::int64_t size = size_of(type.dtype);
  for (const std::int64_t extent : data.shape) size *= extent;
  Tensor& stored = graph.constant(data.array, size > most_by_content ? text("named {}", identity) : "");
  stored.name = identity;
  if (type.bits == 0) return stored;
  Tensor& codes = graph.compute(type.dtype, data.shape, [&](const Exprs& index) {
    return packed_code(stored, {}, flat(index, data.shape), type);
  });
  return graph.narrowed(codes, type.bits);
}

}  // namespace bitlathe::graph::onnx
