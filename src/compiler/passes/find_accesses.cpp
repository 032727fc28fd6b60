#include <unordered_map>

#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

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

  // Returns whether every thread that leaves the region has waited for the previous kernel.
  bool visit(const ir::Region& region, bool waited) {
    for (const ir::Op& op : region.ops) {
      waited |= waits_for_predecessor(*kernel_, op);
      note(op, waited);
      for (const ir::Region& inner : op.regions) visit(inner, waited);
    }
    return waited;
  }

 private:
  void note(const ir::Op& op, bool waited) {
    if (op.code == OpCode::call) {
      const ir::Region& body = kernel_->callee(op).body;
      for (std::size_t i = 0; i < op.operands.size(); ++i) origin_[body.arguments[i].id] = origin_[op.operands[i].id];
      visit(body, waited);
    } else if (op.result && kernel_->type(*op.result).space == ir::Space::global) {
      origin_[op.result->id] = origin_[op.operands[0].id];
    } else if (op.code >= OpCode::load && op.code <= OpCode::atomic) {
      if (ir::Parameter* parameter = origin_[op.operands[0].id]) {
        parameter->read |= op.code != OpCode::store;
        parameter->written |= op.code != OpCode::load;
        parameter->used_early |= !waited;
      }
    }
  }

  ir::Kernel* kernel_;
  std::unordered_map<int, ir::Parameter*> origin_;
};

}  // namespace

void find_accesses(ir::Kernel& kernel, const Target& /*target*/) {
  kernel.has_dependent_launch_wait = Finder(kernel).visit(kernel.body, false);
}

}  // namespace bitlathe::passes
