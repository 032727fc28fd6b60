#include "compiler/passes/rewriter.hpp"

#include <utility>

namespace bitlathe::passes {

using ir::Op;
using ir::OpCode;
using ir::Region;
using ir::Value;

void Rewriter::rewrite(ir::Kernel& kernel, Rule rule) {
  ir::Builder builder(kernel);
  kernel.body = Rewriter(builder, std::move(rule)).copy(kernel.body);
}

Value Rewriter::renamed(Value value) const {
  const auto found = renamed_.find(value.id);
  return found == renamed_.end() ? value : found->second;
}

void Rewriter::emit(const Op& old) {
  Op op{old.code, old.operands, old.result, old.number, old.text, {}, {}, old.stages, old.unrolling};
  for (Value& operand : op.operands) operand = renamed(operand);
  const Location outer_where = std::exchange(builder_->where, old.where);
  const Op* outer = std::exchange(original_, &old);
  const std::optional<Value> result = rule_(*this, op);
  original_ = outer;
  builder_->where = outer_where;
  if (!result || !old.result) return;
  rename(*old.result, *result);
  std::vector<ir::ValueInfo>& values = builder_->kernel().values;
  if (values[result->id].name.empty()) values[result->id].name = values[old.result->id].name;
}

std::optional<Value> Rewriter::emit(const Region& region, std::span<const Value> arguments) {
  for (std::size_t i = 0; i < arguments.size(); ++i) rename(region.arguments[i], arguments[i]);
  for (const Op& op : region.ops) emit(op);
  return region.yields.empty() ? std::nullopt : std::optional(renamed(region.yields[0]));
}

Region Rewriter::copy(const Region& region) {
  Region result;
  for (const Value argument : region.arguments) {
    result.arguments.push_back(builder_->fresh(builder_->type(argument), builder_->kernel().info(argument).name));
  }
  builder_->extend(result, [&] { emit(region, result.arguments); });
  for (const Value value : region.yields) result.yields.push_back(renamed(value));
  return result;
}

std::optional<Value> Rewriter::keep(const Op& op) {
  const std::vector<Value>& in = op.operands;
  if (!op.result) {
    Op kept = op;
    kept.where = builder_->where;
    for (const Region& region : original_->regions) kept.regions.push_back(copy(region));
    builder_->emit(std::move(kept));
    return std::nullopt;
  }
  const ir::Type type = builder_->type(*op.result);
  if (is_binary(op.code)) return builder_->binary(op.code, in[0], in[1]);
  switch (op.code) {
    case OpCode::cast: return builder_->cast(in[0], type.dtype);
    case OpCode::bitcast: return builder_->bitcast(in[0], type);
    case OpCode::vector: return builder_->vector(in);
    case OpCode::extract: return builder_->extract(in[0], static_cast<int>(op.number));
    default: return builder_->emit(op, type);
  }
}

std::optional<Value> Rewriter::expand(const Op& call) {
  return emit(builder_->kernel().callee(call).body, call.operands);
}

}  // namespace bitlathe::passes
