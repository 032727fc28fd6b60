#include "compiler/ir/builder.hpp"

#include <algorithm>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "compiler/ir/arithmetic.hpp"

namespace bitlathe::ir {

Region Builder::region(const std::function<void()>& fill) {
  Region result;
  extend(result, fill);
  return result;
}

void Builder::extend(Region& region, const std::function<void()>& fill) {
  open_.push_back(&region);
  fill();
  open_.pop_back();
}

Value Builder::fresh(Type type, std::string name) {
  if (kernel_->values.size() >= max_values) {
    throw compile_error(where, text("the kernel has more than {} values; unroll less", max_values));
  }
  std::ranges::replace(name, '.', '_');  // of a struct's field, so that it is an identifier
  kernel_->values.push_back({type, std::move(name)});
  return {static_cast<int>(kernel_->values.size()) - 1};
}

Value Builder::constant(DType dtype, Bits bits) {
  const auto [entry, is_new] = constants_.try_emplace({dtype, bits});
  if (is_new) {
    entry->second = fresh({dtype});
    kernel_->values.back().constant = bits;
  }
  return entry->second;
}

Value Builder::integer(DType dtype, std::int64_t value) { return constant(dtype, bits_of_integer(dtype, value)); }

void Builder::emit(Op op) {
  if (open_.empty()) throw compile_error(where, "this computes at run time, so it belongs inside a kernel");
  if (!op.where.file) op.where = where;
  open_.back()->ops.push_back(std::move(op));
}

Value Builder::emit(Op op, Type result) {
  const Value value = fresh(result);
  op.result = value;
  emit(std::move(op));
  return value;
}

// The scalar in every lane of `value`, if there is one.
std::optional<Value> Builder::repeated_lane(Value value) const {
  if (type(value).lanes == 1) return value;
  const auto found = lanes_of_.find(value.id);
  if (found == lanes_of_.end()) return std::nullopt;
  const std::vector<Value>& lanes = found->second;
  return std::ranges::count(lanes, lanes[0]) == std::ssize(lanes) ? std::optional(lanes[0]) : std::nullopt;
}

std::optional<std::int64_t> Builder::known_integer(Value value) const {
  const ValueInfo& info = kernel_->info(repeated_lane(value).value_or(value));
  if (!info.constant || is_float(info.type.dtype)) return std::nullopt;
  return integer_of(info.type.dtype, *info.constant);
}

// Identities of integers, where `b` is a constant.
std::optional<Value> Builder::simplified(OpCode code, Value a, Value b) {
  const std::optional<std::int64_t> known = known_integer(b);
  if (!known) return std::nullopt;
  const Type operand = type(a);
  const auto number = [&](std::int64_t value) { return broadcast(integer(operand.dtype, value), operand.lanes); };
  switch (code) {
    case OpCode::add:
    case OpCode::subtract:
    case OpCode::bit_or:
    case OpCode::bit_xor:
    case OpCode::shift_left:
    case OpCode::shift_right: return *known == 0 ? std::optional(a) : std::nullopt;
    case OpCode::multiply:
    case OpCode::bit_and:
      if (*known == 1 && (code == OpCode::multiply || operand.dtype == DType::boolean)) return a;
      return *known == 0 ? std::optional(b) : std::nullopt;
    case OpCode::floor_divide:
      if (is_power_of_two(*known)) return binary(OpCode::shift_right, a, number(exact_log2(*known)));
      return std::nullopt;
    case OpCode::modulo:
      if (is_power_of_two(*known)) return binary(OpCode::bit_and, a, number(*known - 1));
      return std::nullopt;
    default: return std::nullopt;
  }
}

Value Builder::binary(OpCode code, Value a, Value b) {
  const Type operand = type(a);
  const Type result = is_comparison(code) ? operand.with(DType::boolean) : operand;
  const std::optional<Bits> left = kernel_->info(repeated_lane(a).value_or(a)).constant;
  const std::optional<Bits> right = kernel_->info(repeated_lane(b).value_or(b)).constant;
  if (left && right) {
    return broadcast(constant(result.dtype, compute(binary_function(code, operand.dtype), *left, *right)),
                     result.lanes);
  }
  const bool commutes =
      code == OpCode::add || code == OpCode::multiply || (code >= OpCode::bit_and && code <= OpCode::bit_xor);
  if (left && commutes) std::swap(a, b);
  if (const std::optional<Value> simpler = simplified(code, a, b)) return *simpler;
  return emit({code, {a, b}}, result);
}

Value Builder::select(Value condition, Value if_true, Value if_false) {
  if (const auto known = known_integer(condition)) return *known != 0 ? if_true : if_false;
  return if_true == if_false ? if_true : emit({OpCode::select, {condition, if_true, if_false}}, type(if_true));
}

Value Builder::cast(Value value, DType dtype) {
  const Type from = type(value);
  if (from.dtype == dtype) return value;
  const LaneFunction function = cast_function(from.dtype, dtype);
  if (function == nullptr) {
    if (from.dtype == DType::float32 || dtype == DType::float32) {
      throw compile_error(
          where, text("there is no cast from {} to {}", bitlathe::name_of(from.dtype), bitlathe::name_of(dtype)));
    }
    return cast(cast(value, DType::float32), dtype);
  }
  if (const std::optional<Bits> bits = kernel_->info(value).constant) return constant(dtype, compute(function, *bits));
  if (const auto lane = repeated_lane(value); lane && from.lanes > 1) return broadcast(cast(*lane, dtype), from.lanes);
  return emit({OpCode::cast, {value}}, from.with(dtype));
}

Value Builder::bitcast(Value value, Type type) {
  if (const auto found = source_of_.find(value.id); found != source_of_.end()) value = found->second;
  if (this->type(value) == type) return value;
  const std::optional<Bits> bits = kernel_->info(value).constant;
  if (bits && type.lanes == 1) return constant(type.dtype, *bits);
  const Value result = emit({OpCode::bitcast, {value}}, type);
  source_of_[result.id] = value;
  return result;
}

Value Builder::vector(const std::vector<Value>& lanes) {
  if (lanes.size() == 1) return lanes[0];
  const Value result = emit({OpCode::vector, lanes}, {type(lanes[0]).dtype, static_cast<int>(lanes.size())});
  lanes_of_[result.id] = lanes;
  return result;
}

Value Builder::extract(Value vector, int lane) {
  if (type(vector).lanes == 1) return vector;
  if (const auto found = lanes_of_.find(vector.id); found != lanes_of_.end()) return found->second[lane];
  return emit({.code = OpCode::extract, .operands = {vector}, .number = lane}, type(vector).scalar());
}

Value Builder::offset(Value pointer, Value elements) {
  return known_integer(elements) == 0 ? pointer : emit({OpCode::offset, {pointer, elements}}, type(pointer));
}

Value Builder::allocate(Type pointer, std::int64_t count) {
  return emit({.code = OpCode::allocate, .number = count}, pointer);
}

Value Builder::allocate(Type pointer, Tile tile) {
  const Value result = allocate(pointer, tile.count());
  kernel_->values[result.id].tile = static_cast<int>(kernel_->tiles.size());
  kernel_->tiles.push_back(std::move(tile));
  return result;
}

std::int64_t Builder::domain(Shape shape) {
  kernel_->tiles.push_back({std::move(shape)});
  return std::ssize(kernel_->tiles) - 1;
}

void Builder::copy(Value source, Value target) {
  emit({.code = OpCode::copy,
        .operands = {source, target, constant(type(target).dtype, 0), integer(DType::int32, 1)},
        .number = domain(kernel_->tile(target).shape)});
}

Value Builder::load(Value pointer) { return emit({OpCode::load, {pointer}}, type(pointer).in(Space::value)); }

void Builder::store(Value pointer, Value value) { emit({OpCode::store, {pointer, value}}); }

}  // namespace bitlathe::ir
