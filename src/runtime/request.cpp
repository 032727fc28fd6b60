#include "runtime/request.hpp"

#include "base/support/error.hpp"
#include "base/support/hash.hpp"
#include "compiler/passes/passes.hpp"

namespace bitlathe {

std::string Request::key() const {
  const std::string files = join(
      program, " ", [](const auto& file) { return text("{}:{}:{}", file->name, file->first_line, hash(file->text)); });
  return text("{}{}.{} {}{}", module, files, name, lang::to_string(constants), target != nullptr ? target->name : "");
}

ir::Kernel Request::lowered(const Target& chosen, lang::Portion portion) const {
  const lang::Program files = module.empty() ? program : lang::Program{lang::library_source(module)};
  if (files.empty() || !files[0]) throw value_error("the library has no module '{}'", module);
  ir::Kernel kernel = lang::elaborate(files, name, constants, chosen, portion);
  passes::lower(kernel, chosen);
  return kernel;
}

}  // namespace bitlathe
