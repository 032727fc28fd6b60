#include <algorithm>
#include <set>

#include "passes/passes.hpp"
#include "passes/rewriter.hpp"
#include "support/environment.hpp"
#include "support/text.hpp"

namespace bitlathe::passes {

void select_instructions(ir::Kernel& kernel, const Target& target) {
  if (target.simulated) return;  // it runs the portable bodies as they are
  for (ir::Instruction& instruction : kernel.instructions) {
    std::erase_if(instruction.forms, [&](const ir::NativeForm& form) { return !target.has(form.needs); });
    if (!instruction.forms.empty()) instruction.forms.erase(instruction.forms.begin() + 1, instruction.forms.end());
  }
  std::set<std::string> fallbacks;
  Rewriter::rewrite(kernel, [&](Rewriter& rewriter, const ir::Op& op) {
    if (op.code != ir::OpCode::call || !kernel.callee(op).forms.empty()) return rewriter.keep(op);
    fallbacks.insert(kernel.callee(op).name);
    return rewriter.expand(op);
  });
  for (const std::string& name : fallbacks) {
    log(text("{}: {} has no native form on {}, so its portable body is used", kernel.name, name, target.name));
  }
}

}  // namespace bitlathe::passes
