// Arithmetic. On constants it is Python's, within 64 bits. A constant that meets a run-time value takes its type.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/types/dtype.hpp"
#include "compiler/ir/arithmetic.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using ir::OpCode;

constexpr std::array<std::pair<std::string_view, OpCode>, 17> operators{{
    {"+", OpCode::add},
    {"-", OpCode::subtract},
    {"*", OpCode::multiply},
    {"/", OpCode::divide},
    {"//", OpCode::floor_divide},
    {"%", OpCode::modulo},
    {"min", OpCode::minimum},
    {"max", OpCode::maximum},
    {"&", OpCode::bit_and},
    {"|", OpCode::bit_or},
    {"^", OpCode::bit_xor},
    {"<<", OpCode::shift_left},
    {">>", OpCode::shift_right},
    {"==", OpCode::equal},
    {"!=", OpCode::not_equal},
    {"<", OpCode::less},
    {"<=", OpCode::less_equal},
}};

bool is_shift(OpCode code) { return code == OpCode::shift_left || code == OpCode::shift_right; }
bool is_bitwise(OpCode code) { return code >= OpCode::bit_and && code <= OpCode::bit_xor; }

double real_of(const Elaborator& e, const Object& number) {
  return number.is<double>() ? *number.get<double>() : static_cast<double>(e.constant_integer(number));
}

Object integer_result(const Elaborator& e, OpCode code, std::int64_t a, std::int64_t b) {
  const auto result = static_cast<std::int64_t>(ir::compute(ir::binary_function(code, DType::int64), a, b));
  if (is_comparison(code)) return {result != 0};
  if (is_shift(code) && (b < 0 || b > 63)) throw e.error("cannot shift by {}", b);
  std::int64_t unused = 0;
  if ((code == OpCode::add && __builtin_add_overflow(a, b, &unused)) ||
      (code == OpCode::subtract && __builtin_sub_overflow(a, b, &unused)) ||
      (code == OpCode::multiply && __builtin_mul_overflow(a, b, &unused)) ||
      (code == OpCode::shift_left && result >> b != a)) {
    throw e.error("the result for {} and {} does not fit in 64 bits", a, b);
  }
  return whole(result);
}

std::optional<Object> constant_result(const Elaborator& e, OpCode code, const Object& a, const Object& b) {
  if (code >= OpCode::divide && code <= OpCode::modulo && real_of(e, b) == 0) throw e.error("division by zero");
  if (!a.is<double>() && !b.is<double>() && code != OpCode::divide) {
    const Object result = integer_result(e, code, e.constant_integer(a), e.constant_integer(b));
    return a.is<bool>() && b.is<bool>() && is_bitwise(code) ? Object{e.constant_integer(result) != 0} : result;
  }
  const ir::LaneFunction function = ir::binary_function(code, DType::float64);
  if (function == nullptr) return std::nullopt;
  const ir::Bits bits =
      ir::compute(function, std::bit_cast<ir::Bits>(real_of(e, a)), std::bit_cast<ir::Bits>(real_of(e, b)));
  return is_comparison(code) ? Object{bits != 0} : Object{std::bit_cast<double>(bits)};
}

std::optional<Object> run_time_result(Elaborator& e, OpCode code, const Object& a, const Object& b) {
  ir::Type type = e.common_type(a, is_shift(code) && a.is<ir::Value>() ? a : b);
  if (code == OpCode::divide && !is_float(type.dtype)) type.dtype = DType::float32;
  if (type.dtype == DType::boolean && !is_bitwise(code) && !is_comparison(code)) type.dtype = DType::int32;
  const DType working = is_narrow_float(type.dtype) ? DType::float32 : type.dtype;
  if (ir::binary_function(code, working) == nullptr || (is_shift(code) && is_float(e.type_of(b).dtype)))
    return std::nullopt;
  const auto widened = [&](const Object& number) {  // a constant may lie beyond a narrow float's range
    const bool goes_straight = number.is_constant_number() && !is_comparison(code);
    return e.builder.cast(e.convert(number, goes_straight ? type.with(working) : type), working);
  };
  const ir::Value left = widened(a);
  ir::Value right = widened(b);
  if (is_shift(code)) {
    const int top = 8 * size_of(type.dtype) - 1;
    if (b.is_constant_number() && (e.constant_integer(b) < 0 || e.constant_integer(b) > top)) return std::nullopt;
    right = e.builder.binary(OpCode::bit_and, right, e.convert(whole(top), type));
  }
  const ir::Value result = e.builder.binary(code, left, right);
  return Object{is_comparison(code) ? result : e.builder.cast(result, type.dtype)};
}

Object power(Elaborator& e, const Object& base, const Object& exponent) {
  constexpr std::int64_t most_factors = 64;
  if (base.is_constant_number() && exponent.is_constant_number() &&
      (base.is<double>() || exponent.is<double>() || real_of(e, exponent) < 0)) {
    return {std::pow(real_of(e, base), real_of(e, exponent))};
  }
  const std::int64_t count = exponent.is<std::int64_t>() ? *exponent.get<std::int64_t>() : -1;
  if (count < 0 || count > most_factors) {
    if (base.is_constant_number() && exponent.is<std::int64_t>())
      throw e.error("the exponent {} is not between 0 and {}", count, most_factors);
    return e.call_library("math", "_power", {base, exponent});
  }
  Object result = whole(1);
  for (std::int64_t i = 0; i < count; ++i) result = e.binary("*", result, base);
  return result;
}

std::int64_t stride_after(const Elaborator& e, std::string_view word, const Object& a, const Object& b) {
  const auto* constant = (b.is<std::int64_t>() ? b : a).get<std::int64_t>();
  if (word == "*" && constant != nullptr && *constant > 1) return *constant;
  if (word == "<<" && b.is<std::int64_t>() && *constant > 0 && *constant < 31) return std::int64_t{1} << *constant;
  return word == "+" || word == "-" ? std::max(e.stride_of(a), e.stride_of(b)) : 0;
}

Object equality(Elaborator& e, const Object& a, const Object& b) {
  if (a.is<Layout>() && b.is<Layout>()) return {*a.get<Layout>() == *b.get<Layout>()};
  if (a.is<Format>() && b.is<Format>()) return {a.get<Format>()->name == b.get<Format>()->name};
  if (!a.is<Tuple>() || !b.is<Tuple>()) return {a == b};
  const Objects left = e.items_of(a);
  const Objects right = e.items_of(b);
  Object all{left.size() == right.size()};
  for (std::size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    all = e.binary("&", all, e.binary("==", left[i], right[i]));
  }
  return all;
}

std::optional<Object> other_result(Elaborator& e, std::string_view word, const Object& a, const Object& b) {
  if (word == "==") return equality(e, a, b);
  if (word == "!=") return e.unary("not", equality(e, a, b));
  if (word != "+" || !a.is<Tuple>() || !b.is<Tuple>()) return std::nullopt;
  Objects items = e.items_of(a);
  std::ranges::copy(e.items_of(b), std::back_inserter(items));
  return e.tuple(std::move(items));
}

}  // namespace

Object Elaborator::binary(std::string_view word, const Object& a, const Object& b) {
  if (word == ">" || word == ">=") return binary(word == ">" ? "<" : "<=", b, a);
  if (word == "is" || word == "is not") return {(a == b) == (word == "is")};
  if (word == "not in") return unary("not", binary("in", a, b));
  if (word == "in") {
    Object any{false};
    for (const Object& item : items_of(b)) any = binary("|", any, binary("==", a, item));
    return any;
  }
  const auto has_numbers = [](const Object& operand) { return operand.is_number() || operand.is<Tensor>(); };
  if ((a.is<Tensor>() || b.is<Tensor>()) && has_numbers(a) && has_numbers(b))
    return map({a, b}, [&](const Objects& numbers) { return binary(word, numbers[0], numbers[1]); });
  std::optional<Object> result;
  if (!a.is_number() || !b.is_number()) {
    result = other_result(*this, word, a, b);
  } else if (word == "**") {
    result = power(*this, a, b);
  } else if (const auto* found = std::ranges::find(operators, word, &decltype(operators)::value_type::first);
             found != operators.end()) {
    const bool constant = a.is_constant_number() && b.is_constant_number();
    result = constant ? constant_result(*this, found->second, a, b) : run_time_result(*this, found->second, a, b);
  }
  if (!result) throw error("'{}' cannot take {} and {}", word, describe(a), describe(b));
  if (const std::int64_t stride = result->is<ir::Value>() ? stride_after(*this, word, a, b) : 0)
    strides.try_emplace(*result->get<ir::Value>(), stride);
  return *result;
}

std::int64_t Elaborator::stride_of(const Object& number) const {
  const auto found = number.is<ir::Value>() ? strides.find(*number.get<ir::Value>()) : strides.end();
  return found == strides.end() || kernel.info(found->first).constant ? 0 : found->second;
}

Object Elaborator::unary(std::string_view word, const Object& a) {
  if (word == "not") return binary("^", truth(a), {true});
  if (a.is<Tensor>()) return map({a}, [&](const Objects& numbers) { return unary(word, numbers[0]); });
  const ir::Type type = type_of(a);
  if (word == "+") return a;
  const Object minus_one = a.is<ir::Value>() ? Object{builder.integer(type.dtype, -1)} : whole(-1);
  return binary(word == "-" ? "*" : "^", a, word == "-" && type.dtype == DType::boolean ? whole(-1) : minus_one);
}

Object Elaborator::truth(const Object& object) {
  if (const auto* items = object.get<Tuple>()) return {!items->items.empty()};
  if (const auto* string = object.get<std::string>()) return {!string->empty()};
  if (is_fragment(object))
    throw error("a whole tile is neither true nor false; use T.where, or the operators &, | and ~");
  if (!object.is_number()) return {!object.is_none()};
  if (type_of(object).lanes > 1) throw error("a condition must be one value, not {}", describe(object));
  if (type_of(object).dtype != DType::boolean) return truth(binary("!=", object, whole(0)));
  const auto known = object.is<ir::Value>() ? builder.known_integer(*object.get<ir::Value>()) : std::nullopt;
  return known ? Object{*known != 0} : object;
}

ir::Type Elaborator::type_of(const Object& number) const {
  if (number.is<bool>()) return {DType::boolean};
  if (number.is<double>()) return {DType::float32};
  if (const auto* integer = number.get<std::int64_t>())
    return {ir::fits(DType::int32, *integer) ? DType::int32 : DType::int64};
  if (number.is<std::string>()) throw error("expected a number, not {}; there are T.inf and T.nan", describe(number));
  return builder.type(expect<ir::Value>(number, "a number"));
}

ir::Type Elaborator::common_type(const Object& a, const Object& b) const {
  const ir::Type left = type_of(a);
  const ir::Type right = type_of(b);
  if (left.lanes != right.lanes && std::min(left.lanes, right.lanes) > 1) {
    throw error("{} and {} differ in length", describe(a), describe(b));
  }
  const auto strength = [](const Object& number, DType dtype) {
    return std::tuple(is_float(dtype), dtype != DType::boolean, number.is<ir::Value>(), size_of(dtype));
  };
  const DType stronger = strength(a, left.dtype) < strength(b, right.dtype) ? right.dtype : left.dtype;
  const bool loses_sign = a.is<ir::Value>() && b.is<ir::Value>() && is_unsigned_integer(stronger) &&
                          (is_signed_integer(left.dtype) || is_signed_integer(right.dtype));
  if (loses_sign || (strength(a, left.dtype) == strength(b, right.dtype) && left.dtype != right.dtype)) {
    throw error("{} and {} have no common type; cast one of them", describe(a), describe(b));
  }
  return {stronger, std::max(left.lanes, right.lanes)};
}

ir::Value Elaborator::convert(const Object& number, ir::Type type) {
  if (const auto* integer = number.get<std::int64_t>(); integer != nullptr && !ir::fits(type.dtype, *integer)) {
    throw error("{} does not fit in {}", *integer, name_of(type.dtype));
  }
  const ir::Type given = type_of(number);
  if (given.lanes > 1 && given.lanes != type.lanes)
    throw error("{} cannot become {}", describe(number), type.to_string());
  const auto is_byte_float = [](DType dtype) { return is_float(dtype) && size_of(dtype) == 1; };
  if (given.dtype != type.dtype && (is_byte_float(given.dtype) || is_byte_float(type.dtype)))
    return value_of(call_library("formats", "convert_byte_floats", {{value_of(number)}, {type}}));
  ir::Value value;
  if (const auto* real = number.get<double>()) {
    value = builder.constant(DType::float64, std::bit_cast<ir::Bits>(*real));
  } else {
    value = number.is<ir::Value>() ? *number.get<ir::Value>() : builder.integer(DType::int64, constant_integer(number));
  }
  value = builder.cast(value, type.dtype);
  if (const std::int64_t stride = stride_of(number)) strides.try_emplace(value, stride);
  return given.lanes == 1 ? builder.broadcast(value, type.lanes) : value;
}

bool Elaborator::is_lossless(const Object& number, ir::Type type) const {
  const DType given = type_of(number).dtype;
  const bool widens = is_float(given) == is_float(type.dtype) && size_of(given) < size_of(type.dtype) &&
                      !(is_signed_integer(given) && is_unsigned_integer(type.dtype));
  const bool adapts = number.is_constant_number() && (!number.is<double>() || is_float(type.dtype));
  return given == type.dtype || widens || adapts;
}

ir::Value Elaborator::coerce(const Object& number, ir::Type type) {
  if (!is_lossless(number, type)) {
    throw error("expected {}, not {}; cast one of them, as in T.{}(value)", type.to_string(), describe(number),
                name_of(type_of(number).dtype));
  }
  return convert(number, type);
}

}  // namespace bitlathe::lang
