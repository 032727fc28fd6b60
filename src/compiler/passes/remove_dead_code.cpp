#include <algorithm>
#include <utility>
#include <vector>

#include "compiler/passes/passes.hpp"

namespace bitlathe::passes {
namespace {

// Goes backwards, so that every use of a value is seen before its definition.
void sweep(const ir::Kernel& kernel, ir::Region& region, std::vector<bool>& used) {
  for (const ir::Value value : region.yields) used[value.id] = true;
  std::vector<ir::Op> kept;
  for (auto next = region.ops.rbegin(); next != region.ops.rend(); ++next) {
    ir::Op& op = *next;
    const bool removable = kernel.is_pure(op) || op.code == ir::OpCode::load || op.code == ir::OpCode::allocate;
    if (removable && !(op.result && used[op.result->id])) continue;
    for (ir::Region& inner : op.regions) sweep(kernel, inner, used);
    for (const ir::Value operand : op.operands) used[operand.id] = true;
    kept.push_back(std::move(op));
  }
  std::ranges::reverse(kept);
  region.ops = std::move(kept);
}

void sweep(const ir::Kernel& kernel, ir::Region& region) {
  std::vector<bool> used(kernel.values.size());
  sweep(kernel, region, used);
}

}  // namespace

void remove_dead_code(ir::Kernel& kernel, const Target& /*target*/) {
  sweep(kernel, kernel.setup);
  sweep(kernel, kernel.body);
  for (ir::Instruction& instruction : kernel.instructions) sweep(kernel, instruction.body);
}

}  // namespace bitlathe::passes
