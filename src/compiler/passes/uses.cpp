#include "compiler/passes/uses.hpp"

#include <algorithm>

namespace bitlathe::passes {

using ir::Op;
using ir::OpCode;
using ir::Value;

namespace {

bool may_write(const ir::Kernel& kernel, const Op& op) {
  if (op.code != OpCode::call) return op.code == OpCode::store || op.code == OpCode::atomic;
  const ir::Instruction& instruction = kernel.callee(op);
  return std::ranges::any_of(instruction.body.arguments,
                             [&](Value value) { return kernel.type(value).is_pointer(); }) &&
         has(instruction.body, [&](const Op& inner) { return may_write(kernel, inner); });
}

bool may_write(const ir::Kernel& kernel, const Op& op, std::size_t operand) {
  if (op.code == OpCode::per_thread) return kernel.type(op.operands[operand]).space == ir::Space::fragment;
  if (op.code == OpCode::gemm) return operand == ir::gemm_accumulator;
  return is_on_tiles(op.code) ? operand == 1 : may_write(kernel, op);
}

}  // namespace

Uses::Uses(const ir::Kernel& kernel)
    : kernel_(&kernel), definitions_(kernel.values.size()), users_(kernel.values.size()) {
  note(kernel.body, nullptr);
}

void Uses::note(const ir::Region& region, const Op* owner) {
  for (const Value argument : region.arguments) definitions_[argument.id] = owner;
  for (const Op& op : region.ops) {
    parents_[&op] = owner;
    if (op.result) definitions_[op.result->id] = &op;
    for (const Value operand : op.operands) users_[operand.id].push_back(&op);
    for (const Touch& touch : touches(op)) {
      if (touch.writes) written_.insert(touch.memory);
    }
    for (const ir::Region& inner : op.regions) note(inner, &op);
  }
}

const Op* Uses::child_of(const Op* outer, const Op& op) const {
  const Op* child = &op;
  while (child != nullptr && parent(*child) != outer) child = parent(*child);
  return child;
}

Value Uses::memory_of(Value pointer) const {
  while (definition(pointer) != nullptr && definition(pointer)->result && definition(pointer)->code != OpCode::allocate)
    pointer = definition(pointer)->operands[0];
  return pointer;
}

std::optional<int> Uses::parameter_of(Value pointer) const {
  const auto found = std::ranges::find_if(kernel_->parameters, [&](const ir::Parameter& parameter) {
    return !parameter.values.empty() && parameter.values[0] == pointer;
  });
  return found == kernel_->parameters.end() ? std::nullopt : std::optional<int>(found - kernel_->parameters.begin());
}

bool Uses::is_read_only(Value pointer) const {
  return kernel_->type(pointer).space == ir::Space::global && !written_.contains(memory_of(pointer));
}

std::vector<Touch> Uses::touches(const Op& op) const {
  std::vector<Touch> result;
  for (std::size_t i = 0; i < op.operands.size() && !kernel_->is_pure(op); ++i) {
    if (!kernel_->type(op.operands[i]).is_pointer()) continue;
    result.push_back({memory_of(op.operands[i]), may_write(*kernel_, op, i)});
  }
  return result;
}

std::optional<std::set<const Op*>> Uses::slice(const Op& copy, const Op* loop) const {
  std::set<const Op*> ops;
  std::vector<Value> wanted(copy.operands.begin() + ir::copy_window, copy.operands.end());
  for (const Op* outer = parent(copy); outer != loop; outer = parent(*outer)) {
    if (outer->code == OpCode::while_loop) return std::nullopt;
    ops.insert(outer);
    wanted.insert(wanted.end(), outer->operands.begin(), outer->operands.end());
  }
  while (!wanted.empty()) {
    const Op* op = definition(wanted.back());
    wanted.pop_back();
    if (op == nullptr || child_of(loop, *op) == nullptr || !ops.insert(op).second) continue;
    if (op->code == OpCode::load ? !is_read_only(op->operands[0])
                                 : !kernel_->is_pure(*op) || op->code == OpCode::thread_index)
      return std::nullopt;
    wanted.insert(wanted.end(), op->operands.begin(), op->operands.end());
  }
  return ops;
}

bool waits_for_predecessor(const ir::Kernel& kernel, const Op& op) {
  return op.code == OpCode::call && kernel.callee(op).effect == ir::Effect::grid_dependency;
}

bool has_wgmma(const ir::Kernel& kernel) {
  return has(kernel.body, [](const Op& op) { return op.code == OpCode::gemm && op.text == "wgmma"; });
}

int registers_at_hand(const ir::Kernel& kernel) {
  const int warpgroups = (kernel.threads + 127) / 128 + (kernel.may_specialize ? 1 : 0);
  return 512 / (warpgroups * std::max(kernel.resident, 1)) / 8 * 8;
}

bool must_run_once(const ir::Kernel& kernel, const Op& op) {
  return op.code == OpCode::print || (may_write(kernel, op) && std::ranges::any_of(op.operands, [&](Value operand) {
                                        const ir::Space space = kernel.type(operand).space;
                                        return space == ir::Space::global || space == ir::Space::shared;
                                      }));
}

const ir::Tile* staged_by(const ir::Kernel& kernel, const Op& op) {
  if (op.code != OpCode::copy || !kernel.is_tile(op.operands[ir::copy_target])) return nullptr;
  const ir::Tile& tile = kernel.tile(op.operands[ir::copy_target]);
  return tile.stages > 1 ? &tile : nullptr;
}

}  // namespace bitlathe::passes
