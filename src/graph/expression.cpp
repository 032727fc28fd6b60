#include "graph/expression.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "graph/functions.hpp"
#include "graph/graph.hpp"
#include "graph/indices.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t largest_index = std::int64_t{1} << 48;

Expr with_bits(ir::Bits bits, DType dtype) {
  const auto value = static_cast<std::int64_t>(bits);
  return make({.dtype = dtype, .numbers = {value}, .low = value, .high = value});
}

ir::Bits bits_of(const Expr& number) { return static_cast<ir::Bits>(number->first()); }

Expr rebuilt(const Node& old, const Exprs& operands) {
  switch (old.kind) {
    case Kind::sum: return weighted_sum(operands, old.numbers, old.numbers.back());
    case Kind::quotient: return quotient(operands[0], old.numbers[0]);
    case Kind::remainder: return remainder(operands[0], old.numbers[0]);
    case Kind::clamped: return clamped(operands[0], old.numbers[0]);
    case Kind::checked: return checked(operands[0], old.numbers[0]);
    case Kind::inside: return inside(operands[0], old.numbers[0]);
    case Kind::cast: return cast(operands[0], old.dtype);
    case Kind::bitcast: return bitcast(operands[0], old.dtype);
    case Kind::select: return select(operands[0], operands[1], operands[2]);
    case Kind::apply: return call(old.function, operands[0], operands.size() > 1 ? operands[1] : nullptr);
    default: return make({old.kind, old.dtype, operands, old.numbers, old.function, old.tensor});
  }
}

std::optional<Expr> of_indices(Function function, const Expr& a, const Expr& b) {
  if (!a->is_index || !b->is_index) return std::nullopt;
  if (function == Function::add || function == Function::subtract)
    return weighted_sum({a, b}, {1, function == Function::add ? 1 : -1});
  if (function != Function::multiply || (!known_size(a) && !known_size(b))) return std::nullopt;
  return known_size(b) ? weighted_sum({a}, b->numbers) : weighted_sum({b}, a->numbers);
}

// Exporters compute shapes with these.
std::optional<Expr> of_sizes(Function function, const Size& a, const Size& b, DType dtype) {
  const auto as_value = [&](const Size& size) { return cast(whole(size), dtype); };
  const auto truth = [](bool holds) { return number(holds ? 1 : 0, DType::boolean); };
  const bool is_small = std::max({-a.least(), a.most(), -b.least(), b.most()}) < largest_index;
  switch (function) {
    case Function::minimum: return as_value(std::min(a, b));
    case Function::maximum: return as_value(std::max(a, b));
    case Function::equal: return truth(a == b);
    case Function::not_equal: return truth(a != b);
    case Function::less: return truth(a < b);
    case Function::less_equal: return truth(a <= b);
    default: break;
  }
  if (!is_small) return std::nullopt;
  switch (function) {
    case Function::add: return as_value(a + b);
    case Function::subtract: return as_value(a - b);
    case Function::multiply: return as_value(a * b);
    case Function::floor_divide: return as_value(b == 0 ? 0 : a / b);
    case Function::modulo: return as_value(b == 0 ? 0 : a % b);
    default: return std::nullopt;
  }
}

// The size that a value is a cast of, if its type holds that exactly.
Expr uncast(const Expr& value) {
  if (value->kind != Kind::cast || value->operands[0]->kind != Kind::size || size_of(value->dtype) < 4) return nullptr;
  const Size& size = value->operands[0]->numbers[0];
  const std::int64_t exact = value->dtype == DType::float32 ? 1 << 24 : std::numeric_limits<std::int32_t>::max();
  return surely_at_most(0, size) && surely_at_most(size, exact) ? value->operands[0] : nullptr;
}

Expr with_sizes(const Expr& root, const std::function<std::int64_t(const Size&)>& value_of) {
  return rewrite(root, [&](const Expr& expr) -> Expr {
    return expr->kind == Kind::size ? whole(value_of(expr->numbers[0])) : nullptr;
  });
}

// Null unless it divides by a number. The result may differ in its last bit, which is less than the error of `erf`.
Expr without_division(const Expr& value) {
  if (!applies(value, Function::divide)) return nullptr;
  const auto inverse = static_cast<float>(1 / known_number(value->operands[1]).value_or(0));
  return std::isnormal(inverse) ? value->operands[0] * inverse : nullptr;
}

}  // namespace

Key key_of(std::string_view bytes) {
  const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
  return {digest.high64, digest.low64};
}

Expr make(Node node) {
  Shape words{static_cast<int>(node.kind) << 16 | static_cast<int>(node.dtype) << 8 | static_cast<int>(node.function)};
  words.reserve(3 + node.numbers.size() + 2 * node.operands.size());
  for (const Size& size : node.numbers) {
    if (!size.is_fixed()) words.push_back(~std::ssize(words) * largest_index);
    words.push_back(size.identity().second);
    node.is_constant &= size.is_fixed();
  }
  const auto include = [&](const Key& key, bool is_constant) {
    words.insert(words.end(), {static_cast<std::int64_t>(key.first), static_cast<std::int64_t>(key.second)});
    node.is_constant &= is_constant;
  };
  if (node.tensor != nullptr) include(node.tensor->key, node.tensor->is_constant);
  if (node.kind == Kind::axis) node.axes = {node.first()};
  for (const Expr& operand : node.operands) {
    include(operand->key, operand->is_constant);
    node.depth = std::max(node.depth, operand->depth + 1);
    node.axes.insert(node.axes.end(), operand->axes.begin(), operand->axes.end());
  }
  std::ranges::sort(node.axes);
  node.axes.erase(std::unique(node.axes.begin(), node.axes.end()), node.axes.end());
  for (std::size_t i = 1; node.kind == Kind::reduce && i < node.operands.size(); ++i)
    std::erase(node.axes, node.operands[i]->first());
  node.is_index = node.kind < Kind::number || (node.kind == Kind::number && node.dtype == DType::int64 &&
                                               node.low > -largest_index && node.high < largest_index);
  node.key = key_of({reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]});
  return std::make_shared<const Node>(std::move(node));
}

DType value_type(DType dtype) { return is_narrow_float(dtype) ? DType::float32 : dtype; }

Expr number(double value, DType dtype) {
  return cast(with_bits(ir::bits_of_float(DType::float64, value), DType::float64), dtype);
}

Expr whole(const Size& value) {
  return make({.kind = value.is_fixed() ? Kind::number : Kind::size, .numbers = {value}, .low = value, .high = value});
}

std::optional<std::int64_t> known_integer(const Expr& expr) {
  if (expr->kind != Kind::number || is_float(expr->dtype)) return std::nullopt;
  return ir::integer_of(expr->dtype, bits_of(expr));
}

std::optional<double> known_number(const Expr& expr) {
  if (expr->kind != Kind::number) return std::nullopt;
  const ir::Bits bits = bits_of(expr);
  return load_number(&bits, expr->dtype);
}

std::optional<Size> known_size(const Expr& expr) {
  if (expr->kind == Kind::size) return expr->numbers[0];
  if (const Expr size = is_integer(expr->dtype) ? uncast(expr) : nullptr) return size->numbers[0];
  return known_integer(expr);
}

Size as_size(const Expr& expr) {
  const Expr wide = cast(expr, DType::int64);
  if (const std::optional<Size> size = known_size(wide)) return *size;
  return find_all(wide, Kind::size).at(0)->numbers[0].derive([wide](const Point& point) {
    return *known_integer(with_sizes(wide, [&](const Size& size) { return size.at(point); }));
  });
}

Expr pinned(const Expr& expr) { return with_sizes(expr, &Size::pinned); }

Expr cast(const Expr& value, DType dtype) {
  if (value->dtype == dtype) return value;
  const ir::LaneFunction function = ir::cast_function(value->dtype, dtype);
  if (function == nullptr && (value->dtype == DType::float32 || dtype == DType::float32))
    throw type_error("a cast from {} to {} is not supported", name_of(value->dtype), name_of(dtype));
  if (function == nullptr) return cast(cast(value, DType::float32), dtype);
  if (value->kind == Kind::number) return with_bits(ir::compute(function, bits_of(value)), dtype);
  if (const Expr size = uncast(value)) return cast(size, dtype);
  if (value->kind == Kind::size && dtype == DType::boolean) return number(value->numbers[0] != 0 ? 1 : 0, dtype);
  if (value->kind == Kind::cast && is_narrow_float(dtype) && value->operands[0]->dtype == dtype &&
      value->dtype == DType::float32)
    return value->operands[0];
  return make({Kind::cast, dtype, {value}});
}

Expr bitcast(const Expr& value, DType dtype) {
  if (size_of(value->dtype) != size_of(dtype))
    throw type_error("the bits of {} are no {}", name_of(value->dtype), name_of(dtype));
  if (value->kind == Kind::number) return with_bits(bits_of(value), dtype);
  return value->dtype == dtype ? value : make({Kind::bitcast, dtype, {value}});
}

Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  if (if_true->dtype != if_false->dtype || condition->dtype != DType::boolean) {
    throw type_error("a {} cannot choose between {} and {}", name_of(condition->dtype), name_of(if_true->dtype),
                     name_of(if_false->dtype));
  }
  if (const auto known = known_integer(condition)) return *known != 0 ? if_true : if_false;
  if (same(if_true, if_false)) return if_true;
  return make({Kind::select, if_true->dtype, {condition, if_true, if_false}});
}

Expr call(Function function, const Expr& a, const Expr& b) {
  const Expr& other = b ? b : a;
  if (a->dtype != other->dtype) throw type_error("its inputs are {} and {}", name_of(a->dtype), name_of(other->dtype));
  const DType dtype = result_type(function, a->dtype);
  if (a->kind == Kind::number && other->kind == Kind::number) {
    const std::array<ir::Bits, 2> given{bits_of(a), bits_of(other)};
    ir::Bits result = 0;
    compute(function, a->dtype, given.data(), &given[1], &result, 1);
    return with_bits(result, dtype);
  }
  if (const auto [x, y] = std::pair(known_size(a), known_size(other)); x && y) {
    if (const std::optional<Expr> result = of_sizes(function, *x, *y, dtype)) return *result;
  }
  if (const std::optional<Expr> index = of_indices(function, a, other)) return *index;
  const bool has_unit = function == Function::multiply || (function == Function::bit_and && dtype == DType::boolean);
  if (function == Function::subtract && b->kind == Kind::number && b->first() == 0) return a;
  if (has_unit && known_number(a) == 1) return b;
  if ((has_unit || function == Function::divide) && known_number(b) == 1) return a;
  if (const Expr scaled = function == Function::erf ? without_division(a) : nullptr) return call(function, scaled);
  return make({Kind::apply, dtype, b ? Exprs{a, b} : Exprs{a}, {}, function});
}

Expr load(Tensor& tensor, const Exprs& index) {
  const DType dtype = value_type(tensor.dtype);
  const bool is_known = std::ranges::all_of(index, [](const Expr& at) { return at->kind == Kind::number; });
  if (is_known && !tensor.elements.empty()) return tensor.elements.at(flat(index, tensor.shape)->first());
  if (tensor.is_view) return substitute(tensor.body, axes_of(tensor.shape), index);
  if (is_known && tensor.data.view.data != nullptr) {
    const int size = size_of(tensor.dtype);
    ir::Bits bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(tensor.data.view.data) + flat(index, tensor.shape)->first() * size,
                size);
    return cast(with_bits(tensor.dtype == DType::boolean && bits != 0 ? 1 : bits, tensor.dtype), dtype);
  }
  return make({.kind = Kind::load, .dtype = dtype, .operands = index, .tensor = &tensor});
}

Expr identity_of(Function combine, DType dtype) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (combine == Function::add || combine == Function::multiply) return number(combine == Function::add ? 0 : 1, dtype);
  if (dtype == DType::boolean) return number(combine == Function::maximum ? 0 : 1, dtype);
  return number(combine == Function::maximum ? -infinity : infinity, dtype);
}

void visit(const Expr& root, const std::function<void(const Expr&)>& visitor) {
  std::set<Key> seen;
  const auto enter = [&](const auto& again, const Expr& expr) -> void {
    if (!seen.insert(expr->key).second) return;
    for (const Expr& operand : expr->operands) again(again, operand);
    visitor(expr);
  };
  enter(enter, root);
}

Exprs find_all(const Expr& root, Kind kind) {
  Exprs found;
  visit(root, [&](const Expr& expr) {
    if (expr->kind == kind) found.push_back(expr);
  });
  return found;
}

Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& replace) {
  std::map<Key, Expr> done;
  const auto enter = [&](const auto& again, const Expr& expr) -> Expr {
    Expr& result = done[expr->key];
    if (!result) result = replace(expr);
    if (result) return result;
    Exprs operands;
    operands.reserve(expr->operands.size());
    for (const Expr& operand : expr->operands) operands.push_back(again(again, operand));
    return result = std::ranges::equal(operands, expr->operands, same) ? expr : rebuilt(*expr, operands);
  };
  return enter(enter, root);
}

Expr replaced(const Expr& root, const Expr& old, const Expr& fresh) {
  return rewrite(root, [&](const Expr& expr) { return same(expr, old) ? fresh : nullptr; });
}

Expr substitute(const Expr& root, const Exprs& axes, const Exprs& values) {
  if (std::ranges::equal(axes, values, same)) return root;
  return rewrite(root, [&](const Expr& expr) -> Expr {
    if (expr->kind != Kind::axis) return expr->axes.empty() ? expr : nullptr;
    const auto found = std::ranges::find_if(axes, [&](const Expr& one) { return same(one, expr); });
    return found != axes.end() ? values[found - axes.begin()] : expr;
  });
}

bool depends_on(const Expr& expr, const Expr& axis) {
  return axis->kind == Kind::axis && std::ranges::binary_search(expr->axes, axis->first());
}

}  // namespace bitlathe::graph
