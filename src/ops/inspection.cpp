#include "ops/inspection.hpp"

#include "codegen/codegen.hpp"
#include "ir/print.hpp"
#include "runtime/binary.hpp"

namespace bitlathe {
namespace {

// A CPU's binary has no figures, and may need a compiler for another processor.
Inspection inspection_of(const ir::Kernel& kernel, const Target& target) {
  const Binary binary = target.family == Family::cuda ? binary_of(kernel, target) : Binary{};
  return {ir::print(kernel),   codegen::source(kernel, target), kernel.threads, kernel.shared_size, binary.registers,
          binary.spilled_bytes};
}

}  // namespace

Inspection inspect(const OwnKernel& kernel, const Call& call, const Target* target) {
  if (target != nullptr)
    return inspection_of(kernel.request(call.constants, call.arguments, *target).lowered(*target), *target);
  Device& device = device_named(call.place());
  return inspection_of(kernel.executable(call, device).kernel(), device.facts.target);
}

}  // namespace bitlathe
