#include "graph/graph.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <ranges>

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

void check_shape(const Sizes& shape) {
  if (shape.size() > max_rank) throw value_error("a tensor has up to {} axes, not {}", max_rank, shape.size());
  std::int64_t count = 1;
  for (const Size& extent : shape) {
    if (extent < 0 || std::max<std::int64_t>(extent.hint(), 1) > most_elements / count)
      throw value_error("a tensor cannot have the shape {}; it may have up to 2^40 elements", bracketed(shape));
    count *= std::max<std::int64_t>(extent.hint(), 1);
  }
}

bool is_small(const Sizes& shape) { return are_fixed(shape) && count_of(shape) <= small; }

bool is_foldable(const Tensor& tensor) {
  if (!tensor.body->is_constant || !are_fixed(tensor.shape)) return false;
  const Exprs& operands = tensor.body->operands;
  const Size terms = tensor.body->kind == Kind::reduce ? count_of(Exprs(operands.begin() + 1, operands.end())) : 1;
  return tensor.count() * terms <= most_folded;
}

Key key_of_constant(const Tensor& tensor, std::string_view content) {
  const auto spelled = [](const Size& size) {
    return text("{}{}", size.is_fixed() ? "" : "#", size.identity().second);
  };
  return key_of(text("{} {} {}", name_of(tensor.dtype), join(tensor.shape, " ", spelled), content));
}

// An expression with no free axis, in terms of numbers and sizes alone. Null if it needs a run.
Expr resolved(const Expr& root) {
  bool is_known = true;
  const Expr result = rewrite(root, [&](const Expr& expr) -> Expr {
    if (expr->kind != Kind::load && expr->kind != Kind::reduce && expr->kind != Kind::dequantize &&
        expr->kind != Kind::field && expr->kind != Kind::argument)
      return nullptr;
    Exprs operands = expr->operands;
    if (expr->kind == Kind::load && expr->tensor->is_known())
      std::ranges::transform(operands, operands.begin(), resolved);
    const auto is_number = [](const Expr& at) { return at && at->kind == Kind::number; };
    if (expr->kind != Kind::load || !expr->tensor->is_known() || !std::ranges::all_of(operands, is_number)) {
      is_known = false;
      return expr;
    }
    Expr element = (*expr->tensor)(operands);
    if (element->kind != Kind::load) return element;
    Tensor folded{.dtype = element->dtype, .data = fold(element, {}, element->dtype)};
    return folded({});
  });
  return is_known ? result : nullptr;
}

// Empty unless each follows from numbers and sizes.
Exprs elements_of(const Expr& body, const Sizes& shape, DType dtype) {
  const auto is_known = [](const Expr& load) { return load->tensor->is_known(); };
  if (!is_small(shape) || !std::ranges::all_of(find_all(body, Kind::load), is_known)) return {};
  Exprs elements;
  for (std::int64_t i = 0; i < count_of(shape); ++i) {
    const Expr element = resolved(substitute(body, axes_of(shape), digits(whole(i), shape)));
    if (!element) return {};
    elements.push_back(cast(cast(element, dtype), value_type(dtype)));
  }
  return elements;
}

Expr picked(std::span<const Expr> elements, const Expr& position) {
  if (elements.size() == 1) return elements[0];
  const std::int64_t half = std::ssize(elements) / 2;
  return select(less(position, whole(half)), picked(elements.first(half), position),
                picked(elements.subspan(half), position - whole(half)));
}

}  // namespace

std::optional<std::pair<Tensor*, std::vector<int>>> permuted_source(const Expr& body, const Sizes& shape) {
  if (!body || body->kind != Kind::load || body->operands.size() != shape.size()) return std::nullopt;
  const Exprs axes = axes_of(shape);
  std::vector<int> order;
  for (const Expr& position : body->operands) {
    int next = 0;
    while (next < std::ssize(axes) && (!same(axes[next], position) || std::ranges::count(order, next) > 0)) ++next;
    if (next == std::ssize(axes) || !identical(shape[next], body->tensor->shape[order.size()])) return std::nullopt;
    order.push_back(next);
  }
  return std::pair(body->tensor, order);
}

Tensor* copied_source(const Expr& body, const Sizes& shape) {
  const auto source = permuted_source(body, shape);
  return source && std::ranges::is_sorted(source->second) ? source->first : nullptr;
}

std::vector<int> row_major(const Tensor& tensor) {
  std::vector<int> order(tensor.shape.size());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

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
    if (!applies(condition, Function::bit_and)) return condition->kind == Kind::inside;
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
  Tensor tensor{
      .role = Tensor::Role::given, .dtype = data.view.dtype, .shape = sizes_of(data.view.shape), .is_constant = true};
  tensor.key = key_of_constant(tensor, identity.empty() ? letters_in(data) : identity);
  tensor.data = std::move(data);
  return add(std::move(tensor));
}

Tensor& Graph::empty(DType dtype, const Sizes& shape) {
  Tensor tensor{.role = Tensor::Role::given, .dtype = dtype, .shape = shape, .data = host_array(dtype, {0})};
  std::tie(tensor.is_constant, tensor.key) = std::pair(true, key_of_constant(tensor, {}));
  return add(std::move(tensor));
}

Tensor& Graph::listed(DType dtype, const Exprs& elements, const Sizes& shape) {
  if (elements.empty()) return empty(dtype, shape);
  if (!std::ranges::all_of(elements, &Node::is_constant)) {
    const Expr body = picked(elements, flat(axes_of(shape), shape));
    return add({.dtype = dtype, .shape = shape, .body = body, .elements = elements, .is_view = elements.size() == 1});
  }
  const Array array = host_array(dtype, hints_of(shape));
  for (auto* next = static_cast<std::byte*>(array.view.data); const Expr& element : elements) {
    const std::int64_t bits = cast(element, dtype)->first();
    next = std::copy_n(reinterpret_cast<const std::byte*>(&bits), size_of(dtype), next);
  }
  return constant(array, {});
}

Tensor& Graph::listed(const Sizes& values, const Sizes& shape) {
  Exprs elements(values.size());
  std::ranges::transform(values, elements.begin(), whole);
  return listed(DType::int64, elements, shape);
}

Tensor& Graph::compute(DType dtype, const Sizes& shape, const Element& element) {
  check_shape(shape);
  if (std::ranges::count(shape, 0) > 0) return empty(dtype, shape);
  Tensor tensor{.dtype = dtype, .shape = shape, .body = cast(element(axes_of(shape)), value_type(dtype))};
  tensor.is_constant = is_foldable(tensor);
  tensor.is_view =
      is_view(tensor.body) || (!tensor.is_constant && (tensor.body->is_index || known_number(tensor.body)));
  if (tensor.is_constant && is_small(shape) && find_all(tensor.body, Kind::dequantize).empty())
    return constant(fold(tensor.body, shape, dtype), {});
  if (const Exprs elements = tensor.is_constant ? Exprs{} : elements_of(tensor.body, shape, dtype); !elements.empty())
    return listed(dtype, elements, shape);
  tensor.key = key_of_constant(tensor, text("{} {}", tensor.body->key.first, tensor.body->key.second));
  return add(std::move(tensor));
}

Tensor& Graph::reduce(Function combine, DType dtype, const Sizes& shape, const Sizes& reduced,
                      const std::function<Expr(const Exprs&, const Exprs&)>& element) {
  check_shape(reduced);
  return compute(dtype, shape, [&](const Exprs& kept) {
    if (count_of(reduced) == 0) return identity_of(combine, value_type(dtype));
    Exprs bound;
    for (const Size& extent : reduced) bound.push_back(fresh_axis(extent));
    Exprs operands{cast(element(kept, bound), value_type(dtype))};
    std::ranges::copy_if(bound, std::back_inserter(operands), [](const Expr& one) { return one->kind == Kind::axis; });
    call(combine, operands[0], operands[0]);  // which checks the type
    if (operands.size() == 1) return operands[0];
    if (const Exprs terms =
            is_small(shape) && count_of(shape) == 1 && !operands[0]->is_constant
                ? elements_of(substitute(operands[0], bound, axes_of(reduced)), reduced, value_type(dtype))
                : Exprs{};
        !terms.empty())
      return std::accumulate(terms.begin() + 1, terms.end(), terms[0], std::bind_front(call, combine));
    return make({Kind::reduce, value_type(dtype), operands, {static_cast<int>(dtype)}, combine});
  });
}

Tensor& Graph::map(DType dtype, const std::vector<Tensor*>& operands, const Element& function) {
  Sizes shape;
  for (const Tensor* operand : operands) shape = broadcast_shape(shape, operand->shape);
  return compute(dtype, shape, [&](const Exprs& index) {
    Exprs elements;
    for (Tensor* operand : operands) elements.push_back(broadcast_load(*operand, index));
    return function(elements);
  });
}

Tensor& Graph::reshape(Tensor& tensor, const Sizes& shape) {
  check_shape(shape);
  if (count_of(shape) != tensor.count())
    throw value_error("the shape {} cannot become {}", bracketed(tensor.shape), bracketed(shape));
  if (identical(shape, tensor.shape)) return tensor;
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
    Sizes shape = part->shape;
    if (part->rank() == whole.rank()) shape[axis] = whole.shape[axis];
    if (shape != whole.shape || part->dtype != whole.dtype) {
      throw value_error("{} {} and {} {} cannot be joined along axis {}", name_of(whole.dtype),
                        bracketed(parts[0]->shape), name_of(part->dtype), bracketed(part->shape), axis);
    }
    whole.shape[axis] += part->shape[axis];
    if (part->count() > 0) whole.parts.push_back(part);
  }
  check_shape(whole.shape);
  const auto is_known = +[](const Tensor* part) { return part->is_known(); };
  const auto is_constant = +[](const Tensor* part) { return part->is_constant; };
  if (whole.parts.size() == 1) return *whole.parts[0];
  if (!std::ranges::all_of(whole.parts, is_small(whole.shape) ? is_known : is_constant)) {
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

// Exporters transpose around a scatter. Updating the source in its own order lets the two cancel.
Tensor& Graph::scatter(Tensor& data, Tensor& updates, const std::function<Exprs(const Exprs&)>& destination,
                       std::optional<Function> combine) {
  if (updates.dtype != data.dtype)
    throw type_error("its inputs are {} and {}", name_of(data.dtype), name_of(updates.dtype));
  if (updates.count() == 0) return data;
  if (const auto source = data.is_view ? permuted_source(data.body, data.shape) : std::nullopt;
      source && source->first->dtype == data.dtype) {
    const auto in_source = [&](const Exprs& index) {
      Exprs moved;
      for (const int position : source->second) moved.push_back(index[position]);
      return moved;
    };
    Tensor& result =
        scatter(*source->first, updates, [&](const Exprs& at) { return in_source(destination(at)); }, combine);
    return compute(data.dtype, data.shape, [&](const Exprs& index) { return result(in_source(index)); });
  }
  const Exprs axes = axes_of(updates.shape);
  Exprs operands = destination(axes);
  operands.insert(operands.begin(), updates(axes));
  if (combine) call(*combine, operands[0], operands[0]);  // which checks the type
  const Expr body =
      make({Kind::scatter, operands[0]->dtype, operands, {combine ? 1 : 0}, combine.value_or(Function::add)});
  Tensor& base = stored(data);
  Tensor& changes = add({.dtype = data.dtype, .shape = updates.shape, .body = body, .is_stored = true});
  return add({.role = Tensor::Role::updated, .dtype = data.dtype, .shape = data.shape, .parts = {&base, &changes}});
}

void Graph::check_indices(Tensor& indices, const Sizes& extents, const std::string& name) {
  const auto is_same = [&](const IndexCheck& other) {
    return other.indices == &indices && identical(other.extents, extents);
  };
  if (indices.count() == 0 || std::ranges::any_of(index_checks, is_same)) return;
  const Sizes shape{indices.count() / std::ssize(extents), std::ssize(extents)};
  const auto index_at = [&](const Expr& row, std::int64_t column) {
    return cast(indices(digits(flat({row, whole(column)}, shape), indices.shape)), DType::int64);
  };
  if (indices.is_known() && is_small(indices.shape)) {
    for (std::int64_t i = 0; i < indices.count(); ++i)
      checked(whole(as_size(resolved(indices(digits(whole(i), indices.shape))))), extents[i % extents.size()]);
    return;
  }
  if (indices.is_constant && are_fixed(extents)) {
    for (std::int64_t column = 0; column < shape[1]; ++column)
      fold(checked(index_at(axis(0, shape[0]), column), extents[column]), {shape[0]}, DType::int64);
    return;
  }
  const auto is_safe = [&](std::int64_t column) {
    const Expr index = index_at(axis(0, shape[0]), column);
    return index->is_index && known_integer(inside(index, extents[column])) == 1;
  };
  if (std::ranges::all_of(std::views::iota(std::int64_t{0}, std::ssize(extents)), is_safe)) return;
  const Size run = shape[0].most() <= indices_in_run ? shape[0] : indices_in_run;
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
  Tensor& faults = reduce(Function::maximum, DType::int32, {divided_up(shape[0], run)}, {run}, is_bad);
  index_checks.push_back({&indices, extents, &faults, name});
}

Sizes broadcast_shape(const Sizes& a, const Sizes& b) {
  Sizes shape = a.size() >= b.size() ? a : b;
  const Sizes& other = a.size() >= b.size() ? b : a;
  for (std::ptrdiff_t back = 0; back < std::ssize(other); ++back) {
    Size& extent = shape.rbegin()[back];
    if (extent == 1) extent = other.rbegin()[back];
    if (other.rbegin()[back] != 1 && other.rbegin()[back] != extent)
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
