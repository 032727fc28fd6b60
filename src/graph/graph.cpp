#include "graph/graph.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/fold.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t most_elements = std::int64_t{1} << 40;
constexpr std::int64_t small = 32;                           // elements, as of a shape
constexpr std::int64_t most_folded = std::int64_t{1} << 31;  // steps of work; more is left to a kernel
constexpr int deepest_view = 24;
constexpr std::int64_t indices_in_run = 4096;

void check_shape(const Shape& shape) {
  if (shape.size() > max_rank) throw value_error("a tensor has up to {} axes, not {}", max_rank, shape.size());
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || std::max<std::int64_t>(extent, 1) > most_elements / count)
      throw value_error("a tensor cannot have the shape {}; it may have up to 2^40 elements", bracketed(shape));
    count *= std::max<std::int64_t>(extent, 1);
  }
}

std::int64_t work_of(const Tensor& tensor) {
  const Exprs& operands = tensor.body->operands;
  return tensor.body->kind != Kind::reduce ? tensor.count()
                                           : product(tensor.count(), count_of({operands.begin() + 1, operands.end()}));
}

Key key_of_constant(const Tensor& tensor, std::string_view content) {
  return key_of(text("{} {} {}", name_of(tensor.dtype), bracketed(tensor.shape), content));
}

}  // namespace

std::int64_t Tensor::count() const { return element_count(shape); }

Tensor& root_of(Tensor& tensor) {
  Tensor* root = &tensor;
  while (root->host != nullptr) root = root->host;
  return *root;
}

std::vector<Tensor*> Tensor::sources() const {
  std::vector<Tensor*> found = parts;
  for (Tensor* added : {epilogue.bias, epilogue.residual}) {
    if (added != nullptr) found.push_back(added);
  }
  for (const Expr& one : body ? find_all(body, Kind::load) : Exprs{}) {
    if (std::ranges::count(found, one->tensor) == 0) found.push_back(one->tensor);
  }
  return found;
}

bool is_view(const Expr& body) {
  if (body->depth > deepest_view) return false;
  const auto is_guard = [](const auto& again, const Expr& condition) -> bool {
    if (condition->kind != Kind::apply || condition->function != Function::bit_and)
      return condition->kind == Kind::inside;
    return again(again, condition->operands[0]) && again(again, condition->operands[1]);
  };
  switch (body->kind) {
    case Kind::load: return body->is_constant || find_all(body, Kind::checked).empty();
    case Kind::field:
    case Kind::dequantize: return true;
    case Kind::cast: return size_of(body->dtype) >= size_of(body->operands[0]->dtype) && is_view(body->operands[0]);
    case Kind::select:
      return is_guard(is_guard, body->operands[0]) && is_view(body->operands[1]) &&
             body->operands[2]->kind == Kind::number;
    default: return false;
  }
}

Expr with_body_of(const Tensor& tensor, const Expr& root) {
  return rewrite(root, [&](const Expr& expr) -> Expr {
    if (expr->tensor != &tensor) return nullptr;
    Exprs index;
    for (const Expr& position : expr->operands) index.push_back(with_body_of(tensor, position));
    return substitute(tensor.body, axes_of(tensor.shape), index);
  });
}

Tensor& Graph::add(Tensor tensor) {
  check_shape(tensor.shape);
  tensor.serial = std::ssize(owned_);
  if (!tensor.is_constant) tensor.key = {0, tensor.serial};
  tensor.operators.insert(current_operator.begin(), current_operator.end());
  Tensor*& known = constants_[tensor.is_constant ? tensor.key : Key{}];
  if (known == nullptr || !tensor.is_constant) known = tensors.emplace_back(&owned_.emplace_back(std::move(tensor)));
  return *known;
}

Tensor& Graph::narrowed(Tensor& tensor, int bits) {
  if (bits == 0) return tensor;
  Tensor twin = tensor;
  twin.bits = bits;
  twin.key = key_of_constant(twin, text("{} {} in {} bits", tensor.key.first, tensor.key.second, bits));
  return add(std::move(twin));
}

Tensor& Graph::constant(Array data, std::string_view identity) {
  Tensor tensor{.role = Tensor::Role::given, .dtype = data.view.dtype, .shape = data.view.shape, .is_constant = true};
  tensor.key = key_of_constant(tensor, identity.empty() ? letters_in(data) : identity);
  tensor.data = std::move(data);
  return add(std::move(tensor));
}

Tensor& Graph::constant(const Shape& values, const Shape& shape) {
  const Array array = host_array(DType::int64, shape);
  std::ranges::copy(values, static_cast<std::int64_t*>(array.view.data));
  return constant(array, {});
}

Tensor& Graph::compute(DType dtype, const Shape& shape, const Element& element) {
  check_shape(shape);
  if (element_count(shape) == 0) return constant(host_array(dtype, shape), {});
  Tensor tensor{.dtype = dtype, .shape = shape, .body = cast(element(axes_of(shape)), value_type(dtype))};
  tensor.is_view = is_view(tensor.body);
  tensor.is_constant = tensor.body->is_constant && work_of(tensor) <= most_folded;
  if (tensor.is_constant && tensor.count() <= small && find_all(tensor.body, Kind::dequantize).empty())
    return constant(fold(tensor.body, shape, dtype), {});
  tensor.key = key_of_constant(tensor, text("{} {}", tensor.body->key.first, tensor.body->key.second));
  return add(std::move(tensor));
}

Tensor& Graph::reduce(Function combine, DType dtype, const Shape& shape, const Shape& reduced,
                      const std::function<Expr(const Exprs&, const Exprs&)>& element) {
  check_shape(reduced);
  return compute(dtype, shape, [&](const Exprs& kept) {
    if (element_count(reduced) == 0) return identity_of(combine, value_type(dtype));
    Exprs bound;
    for (const std::int64_t extent : reduced) bound.push_back(fresh_axis(extent));
    Exprs operands{cast(element(kept, bound), value_type(dtype))};
    std::ranges::copy_if(bound, std::back_inserter(operands), [](const Expr& one) { return one->kind == Kind::axis; });
    call(combine, operands[0], operands[0]);  // which checks the type
    if (operands.size() == 1) return operands[0];
    return make({Kind::reduce, value_type(dtype), operands, {static_cast<int>(dtype)}, combine});
  });
}

Tensor& Graph::map(DType dtype, const std::vector<Tensor*>& operands, const Element& function) {
  Shape shape;
  for (const Tensor* operand : operands) shape = broadcast_shape(shape, operand->shape);
  return compute(dtype, shape, [&](const Exprs& index) {
    Exprs elements;
    for (Tensor* operand : operands) elements.push_back(broadcast_load(*operand, index));
    return function(elements);
  });
}

Tensor& Graph::reshape(Tensor& tensor, const Shape& shape) {
  check_shape(shape);
  if (element_count(shape) != tensor.count())
    throw value_error("the shape {} cannot become {}", bracketed(tensor.shape), bracketed(shape));
  if (shape == tensor.shape) return tensor;
  return compute(tensor.dtype, shape,
                 [&](const Exprs& index) { return tensor(digits(flat(index, shape), tensor.shape)); });
}

Tensor& Graph::stored(Tensor& tensor) {
  const Expr body = tensor.count() > 0 ? tensor(axes_of(tensor.shape)) : nullptr;
  return add({.dtype = tensor.dtype, .shape = tensor.shape, .body = body, .is_stored = true});
}

Tensor& Graph::join(const std::vector<Tensor*>& parts, int axis) {
  Tensor whole{.role = Tensor::Role::joined, .dtype = parts[0]->dtype, .shape = parts[0]->shape, .axis = axis};
  whole.shape[axis] = 0;
  for (Tensor* part : parts) {
    Shape shape = part->shape;
    if (part->rank() == whole.rank()) shape[axis] = whole.shape[axis];
    if (shape != whole.shape || part->dtype != whole.dtype) {
      throw value_error("{} {} and {} {} cannot be joined along axis {}", name_of(whole.dtype),
                        bracketed(parts[0]->shape), name_of(part->dtype), bracketed(part->shape), axis);
    }
    whole.shape[axis] += part->shape[axis];
    if (part->count() > 0) whole.parts.push_back(part);
  }
  check_shape(whole.shape);
  if (whole.parts.size() == 1) return *whole.parts[0];
  if (!std::ranges::all_of(whole.parts, &Tensor::is_constant)) {
    for (Tensor*& part : whole.parts) part = &stored(*part);
    return add(std::move(whole));
  }
  if (whole.parts.size() > 8) {  // halves keep the expression shallow
    const auto middle = whole.parts.begin() + std::ssize(whole.parts) / 2;
    return join({&join({whole.parts.begin(), middle}, axis), &join({middle, whole.parts.end()}, axis)}, axis);
  }
  return compute(whole.dtype, whole.shape, [&](const Exprs& index) {
    Expr result;
    Exprs in_part = index;
    Expr position = index[axis];
    for (Tensor* part : whole.parts) {
      in_part[axis] = clamped(position, part->shape[axis]);
      result = result ? select(inside(position, part->shape[axis]), (*part)(in_part), result) : (*part)(in_part);
      position = position - graph::whole(part->shape[axis]);
    }
    return result;
  });
}

void Graph::check_indices(Tensor& indices, const Shape& extents, const std::string& name) {
  const auto is_same = [&](const IndexCheck& other) { return other.indices == &indices && other.extents == extents; };
  if (indices.count() == 0 || std::ranges::any_of(index_checks, is_same)) return;
  const Shape shape{indices.count() / std::ssize(extents), std::ssize(extents)};
  const auto index_at = [&](const Expr& row, std::int64_t column) {
    return cast(indices(digits(flat({row, whole(column)}, shape), indices.shape)), DType::int64);
  };
  if (indices.is_constant) {
    for (std::int64_t column = 0; column < shape[1]; ++column)
      fold(checked(index_at(axis(0, shape[0]), column), extents[column]), {shape[0]}, DType::int64);
    return;
  }
  const std::int64_t run = std::min(shape[0], indices_in_run);
  const auto is_bad = [&](const Exprs& kept, const Exprs& within) {
    Expr any = number(0, DType::boolean);
    for (std::int64_t column = 0; column < shape[1]; ++column) {
      const Expr index = index_at(clamped(kept[0] * whole(run) + within[0], shape[0]), column);
      const Expr is_outside = call(Function::bit_or, less(index, whole(-extents[column])),
                                   call(Function::less_equal, whole(extents[column]), index));
      any = column == 0 ? is_outside : call(Function::bit_or, any, is_outside);
    }
    return any;
  };
  Tensor& faults = reduce(Function::maximum, DType::int32, {ceil_div(shape[0], run)}, {run}, is_bad);
  index_checks.push_back({&indices, extents, &faults, name});
}

Shape broadcast_shape(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& other = a.size() >= b.size() ? b : a;
  for (std::ptrdiff_t back = 0; back < std::ssize(other); ++back) {
    std::int64_t& extent = shape.rbegin()[back];
    if (extent == 1) extent = other.rbegin()[back];
    if (other.rbegin()[back] != extent && other.rbegin()[back] != 1)
      throw value_error("the shapes {} and {} cannot be broadcast together", bracketed(a), bracketed(b));
  }
  return shape;
}

Expr broadcast_load(Tensor& tensor, const Exprs& index) {
  Exprs at(index.end() - tensor.rank(), index.end());
  for (int i = 0; i < tensor.rank(); ++i) at[i] = tensor.shape[i] == 1 ? whole(0) : at[i];
  return tensor(at);
}

}  // namespace bitlathe::graph
