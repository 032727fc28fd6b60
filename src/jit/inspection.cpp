#include "jit/inspection.hpp"

#include "compiler/codegen/codegen.hpp"
#include "compiler/ir/print.hpp"
#include "runtime/binary.hpp"

namespace bitlathe {
namespace {

std::map<std::string, ir::Tile> fragments_of(const ir::Kernel& kernel) {
  std::map<std::string, ir::Tile> fragments;
  for (const ir::ValueInfo& value : kernel.values) {
    if (value.type.space == ir::Space::fragment && value.tile >= 0 && !value.name.empty() &&
        kernel.tiles[value.tile].spread)
      fragments[value.name] = kernel.tiles[value.tile];
  }
  return fragments;
}

// Other binaries have no figures, and may need a compiler for another processor.
Inspection inspection_of(const ir::Kernel& kernel, const Target& target) {
  const Binary binary =
      target.family == Family::cuda || target.family == Family::hip ? binary_of(kernel, target) : Binary{};
  return {ir::print(kernel),   codegen::source(kernel, target),
          kernel.threads,      kernel.shared_size,
          binary.registers,    binary.spilled_bytes,
          fragments_of(kernel)};
}

}  // namespace

Inspection inspect(const UserKernel& kernel, const Call& call, const Target* target) {
  if (target != nullptr) return inspection_of(kernel.request(call, *target).lowered(*target), *target);
  Device& device = device_named(call.place());
  return inspection_of(kernel.executable(call, device).kernel(), device.facts.target);
}

}  // namespace bitlathe
