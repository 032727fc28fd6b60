// An instruction is compiled once for each combination of operand types and constants that it is called with.
#include <algorithm>

#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

bool is_constant(const Object& object) {
  if (const auto* tuple = object.get<Tuple>()) return std::ranges::all_of(tuple->items, is_constant);
  return object.is_none() || object.is_constant_number() || object.is<std::string>() || object.is<ir::Type>();
}

std::optional<ir::Value> operand_of(const Object& object) {
  if (const auto* place = object.get<Place>()) return place->pointer;
  return object.is<ir::Value>() ? std::optional(*object.get<ir::Value>()) : std::nullopt;
}

std::string spelled(const Elaborator& e, const Object& constant) {
  if (const auto* string = constant.get<std::string>()) return *string;
  if (const auto* type = constant.get<ir::Type>()) return type->to_string();
  return std::to_string(e.constant_integer(constant));
}

}  // namespace

Object Elaborator::call_instruction(const Function& function, const Objects& values) {
  if (!in_grid()) throw error("an instruction can only run inside `with T.grid(...)`");
  ir::Op op{ir::OpCode::call};
  std::string key = text("{} {}", static_cast<const void*>(function.node), static_cast<const void*>(function.outer));
  for (const Object& value : values) {
    if (const std::optional<ir::Value> operand = operand_of(value)) {
      const bool checked = value.is<Place>() && function.effect != ir::Effect::hint;
      op.operands.push_back(checked ? address(*value.get<Place>()) : *operand);
    } else if (!is_constant(value)) {
      throw error("an instruction takes numbers, vectors, places and constants, not {}", describe(value));
    }
    key += ", " + describe(value);
  }
  if (!specialized_.contains(key)) {
    ir::Instruction instruction{function.node->text, function.whole_warp, function.effect};
    Objects inner = values;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::optional<ir::Value> operand = operand_of(values[i]);
      if (!operand) continue;
      const ir::Value argument = builder.fresh(builder.type(*operand), function.parameters()[i].text);
      instruction.body.arguments.push_back(argument);
      inner[i] = values[i].is<Place>() ? boxed(Place{argument}) : Object{argument};
    }
    const bool waits = function.effect == ir::Effect::async_wait || function.effect == ir::Effect::mma_wait;
    if (waits && !values.empty()) instruction.pending = static_cast<int>(constant_integer(values[0]));
    if (function.effect >= ir::Effect::barrier_init && function.effect <= ir::Effect::bulk_copy &&
        (op.operands.size() < 2 || builder.type(op.operands[0]) != ir::Type{DType::uint64, 1, ir::Space::shared})) {
      throw error("an instruction on a barrier takes a shared uint64 and then a run-time number");
    }
    ir::Instruction* outer = std::exchange(instruction_, &instruction);
    builder.extend(instruction.body, [&] {
      if (const Object result = run(function, inner); !result.is_none()) instruction.body.yields = {value_of(result)};
    });
    instruction_ = outer;
    instruction.pure = function.effect == ir::Effect::none && !function.whole_warp && !instruction.is_opaque &&
                       !instruction.body.yields.empty() && kernel.is_pure(instruction.body);
    specialized_[key] = std::ssize(kernel.instructions);
    kernel.instructions.push_back(std::move(instruction));
  }
  op.number = specialized_[key];
  const std::vector<ir::Value>& yields = kernel.callee(op).body.yields;
  if (!yields.empty()) return {builder.emit(op, builder.type(yields[0]))};
  builder.emit(op);
  return {};
}

// In the pattern, {name} is an operand or a constant, {result} is the result, and doubled braces are braces.
void Elaborator::add_native_form(ir::NativeForm form, const std::string& pattern,
                                 const std::optional<Object>& updates) {
  if (instruction_ == nullptr) throw error("assembly belongs in a function marked @T.instruction");
  const auto argument = [&](const Object& object) {
    const std::optional<ir::Value> operand = operand_of(object);
    if (operand && std::ranges::count(instruction_->body.arguments, *operand) > 0) return *operand;
    throw error("assembly can only use the instruction's own operands, not {}", describe(object));
  };
  form.pieces.emplace_back();
  if (updates && !updates->is_none()) form.updates = argument(*updates);
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    const char c = pattern[at];
    if ((c != '{' && c != '}') || pattern[at + 1] == c) {
      form.pieces.back().text += c;
      at += c == '{' || c == '}' ? 1 : 0;
      continue;
    }
    const std::size_t end = pattern.find('}', at + 1);
    if (c == '}' || end == std::string::npos)
      throw error("a brace in this assembly has no partner; write a literal one twice");
    const std::string name = pattern.substr(at + 1, end - at - 1);
    at = end;
    const Object* named = find(name);
    if (name != "result" && named == nullptr) throw error("the assembly names '{}', which is not defined", name);
    const Object value = name == "result" ? Object{} : usable(name, *named);
    if (name != "result" && is_constant(value)) {
      form.pieces.back().text += spelled(*this, value);
    } else {
      form.pieces.back().operand = name == "result" ? ir::NativeForm::result : argument(value);
      form.pieces.emplace_back();
    }
  }
  instruction_->forms.push_back(std::move(form));
}

}  // namespace bitlathe::lang
