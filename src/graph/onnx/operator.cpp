#include "graph/onnx/operator.hpp"

#include "graph/fold.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t most_values = 1 << 16;
constexpr std::int64_t most_by_content = 1024;  // bytes of a constant that is known by them, and not by its name

// Its values are decoded only if a plan wants more of it than the matmul that it was rounded for.
Tensor& rounded_constant(Graph& graph, const Data& data, std::string_view identity) {
  const auto& [weight, is_transposed] = *data.rounded;
  const Sizes shape = sizes_of(weight.shape());
  Tensor& matrix = graph.add({.role = Tensor::Role::given,
                              .shape = shape,
                              .fetch = [weight = weight] { return weight.dequantize(); },
                              .rounded = data.rounded,
                              .is_constant = true,
                              .key = key_of(text("rounded {}", identity))});
  const Sizes own = sizes_of(data.shape);
  return graph.compute(type_numbered(data.type).dtype, own, [&, flips = is_transposed](const Exprs& index) {
    const Exprs at = digits(flat(index, own), flips ? Sizes{shape[1], shape[0]} : shape);
    return matrix(flips ? Exprs{at[1], at[0]} : at);
  });
}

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

const Attribute* Attributes::find(std::string_view name) const {
  const auto found = node.attributes.find(name);
  return found != node.attributes.end() ? &found->second : nullptr;
}

std::int64_t Attributes::integer(std::string_view name, std::optional<std::int64_t> otherwise) const {
  const Shape given = integers(name, otherwise ? Shape{*otherwise} : Shape{});
  if (given.size() != 1) throw value_error("its attribute '{}' must be one integer", name);
  return given[0];
}

double Attributes::real(std::string_view name, double otherwise) const {
  const Attribute* given = find(name);
  if (given != nullptr && given->reals.size() != 1) throw value_error("its attribute '{}' must be one float", name);
  return given != nullptr ? given->reals[0] : otherwise;
}

std::string Attributes::word(std::string_view name, std::string_view otherwise) const {
  return find(name) != nullptr && !find(name)->words.empty() ? find(name)->words[0] : std::string(otherwise);
}

Shape Attributes::integers(std::string_view name, const Shape& otherwise) const {
  return find(name) != nullptr ? find(name)->integers : otherwise;
}

const Body& Attributes::body(std::string_view name) const {
  if (find(name) == nullptr || !find(name)->body) throw value_error("its attribute '{}' must be a graph", name);
  return *find(name)->body;
}

Exprs Operator::values(std::size_t position) const {
  Tensor& tensor = (*this)[position];
  if (tensor.count() > most_values)
    throw value_error("its input {} has the shape {}", position, bracketed(tensor.shape));
  if (!tensor.is_known()) throw NeedsValues{&tensor};
  if (!tensor.elements.empty() || tensor.count() == 0) return tensor.elements;
  Tensor& known = graph.constant(values_of(tensor), {});
  Exprs found;
  for (std::int64_t i = 0; i < tensor.count(); ++i) found.push_back(known(digits(whole(i), known.shape)));
  return found;
}

Sizes Operator::sizes(std::size_t position) const {
  if (!is_integer((*this)[position].dtype))
    throw type_error("its input {} is {}, but must hold integers", position, name_of((*this)[position].dtype));
  Sizes found;
  for (const Expr& value : values(position)) found.push_back(as_size(value));
  return found;
}

Expr Operator::value(std::size_t position) const {
  static_cast<void>(scalar(position));
  return values(position)[0];
}

std::optional<Sizes> Operator::either(std::string_view name, std::size_t position) const {
  if (has(position)) return sizes(position);
  return find(name) != nullptr ? std::optional(sizes_of(find(name)->integers)) : std::nullopt;
}

Expr Operator::scalar(std::size_t position) const {
  Tensor& tensor = (*this)[position];
  if (tensor.count() != 1)
    throw value_error("its input {} must be one number, not {}", position, bracketed(tensor.shape));
  return tensor(Exprs(tensor.rank(), whole(0)));
}

void Operator::check_indices(std::size_t position, const Sizes& extents) const {
  Tensor& indices = (*this)[position];
  if (!is_integer(indices.dtype)) throw type_error("its indices are {}, but must be integers", name_of(indices.dtype));
  graph.check_indices(indices, extents, wants(0) ? node.outputs[0] : node.name);
}

void Operator::need_rank(std::size_t position, int rank) const {
  if ((*this)[position].rank() != rank)
    throw value_error("its input {} is {}, but must have {} axes", position, bracketed((*this)[position].shape), rank);
}

void Operator::need_shape(std::size_t position, const Sizes& shape) const {
  if ((*this)[position].shape != shape)
    throw value_error("its input {} is {}, but must be {}", position, bracketed((*this)[position].shape),
                      bracketed(shape));
}

std::vector<Tensor*> Operator::apply_for(std::size_t outputs, std::string_view type, std::vector<Tensor*> operands,
                                         const std::vector<Setting>& settings) const {
  Node other{std::string(type), {}, std::vector(outputs, node.name), {}, node.name, newest_opset};
  for (const Setting& setting : settings) other.attributes[setting.name] = attribute_of(setting);
  Operator applied{{other}, graph, std::move(operands), inlined};
  return rules().at(type).import(applied).tensors;
}

Tensor& Operator::apply(std::string_view type, std::vector<Tensor*> operands,
                        const std::vector<Setting>& settings) const {
  return *apply_for(1, type, std::move(operands), settings)[0];
}

Attribute attribute_of(const Setting& setting) {
  if (const auto* given = std::get_if<Attribute>(&setting.value)) return *given;
  Attribute attribute;
  if (const auto* integer = std::get_if<std::int64_t>(&setting.value)) attribute.integers = {*integer};
  if (const auto* integers = std::get_if<Shape>(&setting.value)) attribute.integers = *integers;
  if (const auto* number = std::get_if<double>(&setting.value)) attribute.reals = {*number};
  if (const auto* word = std::get_if<std::string>(&setting.value)) attribute.words = {*word};
  return attribute;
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
  if (data.rounded) return rounded_constant(graph, data, identity);
  std::int64_t size = size_of(type.dtype);
  for (const std::int64_t extent : data.shape) size *= extent;
  Tensor& stored = graph.constant(data.array, size > most_by_content ? text("named {}", identity) : "");
  stored.name = identity;
  if (type.bits == 0) return stored;
  const Sizes shape = sizes_of(data.shape);
  Tensor& codes = graph.compute(type.dtype, shape,
                                [&](const Exprs& index) { return packed_code(stored, {}, flat(index, shape), type); });
  return graph.narrowed(codes, type.bits);
}

}  // namespace bitlathe::graph::onnx
