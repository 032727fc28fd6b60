#include <unordered_map>

#include "passes/passes.hpp"

namespace bitlathe::passes {
namespace {

using ir::OpCode;

// Pointers are never stored or selected, so each one leads back to a single parameter or allocation.
class Finder {
 public:
  explicit Finder(ir::Kernel& kernel) : kernel_(&kernel) {
    for (ir::Parameter& parameter : kernel.parameters) {
      if (!parameter.values.empty()) origin_[parameter.values[0].id] = &parameter;
    }
  }

  void visit(const ir::Op& op) {
    if (op.code == OpCode::call) {
      const ir::Region& body = kernel_->callee(op).body;
      for (std::size_t i = 0; i < op.operands.size(); ++i) origin_[body.arguments[i].id] = origin_[op.operands[i].id];
      walk(body, [&](const ir::Op& inner) { visit(inner); });
    } else if (op.result && kernel_->type(*op.result).space == ir::Space::global) {
      origin_[op.result->id] = origin_[op.operands[0].id];
    } else if (op.code == OpCode::load || op.code == OpCode::store) {
      if (ir::Parameter* parameter = origin_[op.operands[0].id]) {
        (op.code == OpCode::load ? parameter->read : parameter->written) = true;
        parameter->used_early |= !kernel_->waits_for_predecessor;
      }
    }
  }

 private:
  ir::Kernel* kernel_;
  std::unordered_map<int, ir::Parameter*> origin_;
};

}  // namespace

void find_accesses(ir::Kernel& kernel, const Target& /*target*/) {
  Finder finder(kernel);
  for (const ir::Op& op : kernel.body.ops) {  // a wait counts only at the top, where every thread passes it
    kernel.waits_for_predecessor |= op.code == OpCode::call && kernel.callee(op).effect == ir::Effect::grid_dependency;
    finder.visit(op);
    for (const ir::Region& region : op.regions) walk(region, [&](const ir::Op& inner) { finder.visit(inner); });
  }
}

}  // namespace bitlathe::passes
