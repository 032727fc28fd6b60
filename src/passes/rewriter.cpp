#include "passes/rewriter.hpp"

#include <utility>

namespace bitlathe::passes {

using ir::Op;
using ir::OpCode;
using ir::Region;
using ir::Value;

void Rewriter::rewrite(ir::Kernel& kernel, Rule rule) {
  kernel.body = Rewriter(kernel, std::move(rule)).copy(kernel.body);
}

Value Rewriter::renamed(Value value) const {
  const auto found = renamed_.find(value.id);
  return found == renamed_.end() ? value : found->second;
}

void Rewriter::emit_all(const Region& region) {
  std::vector<ir::ValueInfo>& values = builder_.kernel().values;
  for (const Op& old : region.ops) {
    Op op{old.code, old.operands, old.result, old.number, old.text};
    for (Value& operand : op.operands) operand = renamed(operand);
    builder_.where = old.where;
    regions_ = &old.regions;
    const std::optional<Value> result = rule_(*this, op);
    if (!result || !old.result) continue;
    renamed_[old.result->id] = *result;
    if (values[result->id].name.empty()) values[result->id].name = values[old.result->id].name;
  }
}

Region Rewriter::copy(const Region& region) {
  Region result;
  for (const Value argument : region.arguments) {
    result.arguments.push_back(builder_.fresh(builder_.type(argument), builder_.kernel().info(argument).name));
    renamed_[argument.id] = result.arguments.back();
  }
  builder_.extend(result, [&] { emit_all(region); });
  for (const Value value : region.yields) result.yields.push_back(renamed(value));
  return result;
}

std::optional<Value> Rewriter::keep(const Op& op) {
  const std::vector<Value>& in = op.operands;
  if (!op.result) {
    Op kept = op;
    kept.where = builder_.where;
    for (const Region& region : *regions_) kept.regions.push_back(copy(region));
    builder_.emit(std::move(kept));
    return std::nullopt;
  }
  const ir::Type type = builder_.type(*op.result);
  if (is_binary(op.code)) return builder_.binary(op.code, in[0], in[1]);
  switch (op.code) {
    case OpCode::cast: return builder_.cast(in[0], type.dtype);
    case OpCode::bitcast: return builder_.bitcast(in[0], type);
    case OpCode::vector: return builder_.vector(in);
    case OpCode::extract: return builder_.extract(in[0], static_cast<int>(op.number));
    default: return builder_.emit(op, type);
  }
}

std::optional<Value> Rewriter::expand(const Op& call) {
  const Region& body = builder_.kernel().callee(call).body;
  for (std::size_t i = 0; i < body.arguments.size(); ++i) renamed_[body.arguments[i].id] = call.operands[i];
  emit_all(body);
  return body.yields.empty() ? std::nullopt : std::optional(renamed(body.yields[0]));
}

}  // namespace bitlathe::passes
