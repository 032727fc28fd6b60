#include "compiler/lang/outline.hpp"

#include "base/support/error.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {

Signature signature_of(const Program& program, std::string_view name, const Target& target) {
  using Kind = Signature::Kind;
  ir::Kernel unused;
  Elaborator elaborator(unused, target);
  const Function& function = elaborator.find_kernel(program, name);
  Signature signature{function.node->text};
  for (std::size_t i = 0; i < function.parameters().size(); ++i) {
    if (const Scope* type = function.annotations[i].scope();
        type != nullptr &&
        type == elaborator.attribute(elaborator.import("bitlathe.kernels.tiles.weights"), "Weight").scope())
      signature.weights[signature.parameters.size()] = function.parameters()[i].text;
    for (const Declaration& declared : elaborator.declarations_of(function, i)) {
      const auto* tensor = declared.annotation.get<Annotation>();
      const Kind kind = tensor == nullptr ? Kind::scalar : tensor->dtype ? Kind::tensor : Kind::any_tensor;
      if (declared.is_constant()) {
        signature.constants.push_back(declared.name);
      } else {
        signature.parameters.push_back({declared.name, kind});
      }
    }
  }
  return signature;
}

std::vector<std::string> kernels_of(const Program& program, const Target& target) {
  ir::Kernel unused;
  Elaborator elaborator(unused, target);
  return elaborator.find_kernels(program, elaborator.new_scope(Scope::Kind::module, "the program"));
}

std::vector<std::string> strings_in(std::string_view module, const std::string& name) {
  ir::Kernel unused;
  Elaborator elaborator(unused, target_named("cpu:scalar"));
  Scope& scope = elaborator.new_scope(Scope::Kind::module, std::string(module));
  elaborator.run_file(library_source(module), scope);
  std::vector<std::string> strings;
  for (const Object& item : elaborator.items_of(scope.names.at(name)))
    strings.push_back(elaborator.expect<std::string>(item, "a string"));
  return strings;
}

Layout layout_spelled(std::string_view expression) {
  ir::Kernel unused;
  Elaborator elaborator(unused, target_named("cuda:sm_90"));
  Scope& scope = elaborator.new_scope(Scope::Kind::module, "the layout");
  elaborator.run_file(make_source("<layout>", text("import bitlathe as _bitlathe\nlayout = {}", expression), 0), scope);
  const Object& value = scope.names.at("layout");
  if (!value.is<Layout>()) throw type_error("only a layout can be drawn, not {}", elaborator.describe(value));
  return *value.get<Layout>();
}

}  // namespace bitlathe::lang
