#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/text.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/rewriter.hpp"

namespace bitlathe::passes {

void select_instructions(ir::Kernel& kernel, const Target& target) {
  if (target.simulated) return;  // it runs the portable bodies as they are
  for (ir::Instruction& instruction : kernel.instructions) {
    std::erase_if(instruction.forms, [&](const ir::NativeForm& form) { return !target.has_all(form.needs); });
    if (!instruction.forms.empty()) instruction.forms.erase(instruction.forms.begin() + 1, instruction.forms.end());
  }
  Rewriter::rewrite(kernel, [&](Rewriter& rewriter, const ir::Op& op) {
    if (op.code != ir::OpCode::call) return rewriter.keep(op);
    const bool is_native = !kernel.callee(op).forms.empty();
    kernel.ran_native.try_emplace(kernel.callee(op).name, true).first->second &= is_native;
    return is_native ? rewriter.keep(op) : rewriter.expand(op);
  });
  for (const auto& [name, is_native] : kernel.ran_native) {
    if (!is_native)
      log(text("{}: {} has no native form on {}, so its portable body is used", kernel.name, name, target.name));
  }
}

}  // namespace bitlathe::passes
