#include <unistd.h>

#include "cli/json.hpp"
#include "codegen/codegen.hpp"
#include "ir/print.hpp"
#include "lang/imports.hpp"
#include "runtime/binary.hpp"
#include "runtime/request.hpp"
#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe::cli {
namespace {

lang::Constants constants_of(const std::vector<std::string>& definitions) {
  lang::Constants constants;
  for (const std::string& definition : definitions) {
    const std::size_t sign = definition.find('=');
    if (sign == std::string::npos) throw value_error("-D takes NAME=VALUE, not '{}'", definition);
    constants[definition.substr(0, sign)] = lang::parse_constant(definition.substr(sign + 1));
  }
  return constants;
}

}  // namespace

void compile(const CompileOptions& options) {
  const bool binary = options.emit == "binary";
  if (binary && options.output.empty() && (options.json || isatty(STDOUT_FILENO) != 0))
    throw value_error("a binary needs a file to go to; name one with -o");
  const Target& target = target_named(options.target);
  const Request request{"", options.kernel, constants_of(options.constants), lang::read_program(options.file)};
  for (const auto& file : request.program) {
    if (std::error_code ignored; std::filesystem::equivalent(file->name, options.output, ignored))
      throw value_error("-o names the kernel file '{}' itself", file->name);
  }
  const ir::Kernel kernel = request.lowered(target);
  const auto readable = [&] { return options.emit == "ir" ? ir::print(kernel) : codegen::source(kernel, target); };
  const Binary built = binary ? binary_of(kernel, target) : Binary{};
  const std::string result = binary ? built.code : readable();
  if (!options.output.empty()) write_file_atomically(options.output, result);
  if (options.json) {
    Json report{{"kernel", kernel.name},     {"symbol", codegen::symbol_of(kernel)},
                {"target", target.name},     {"threads", kernel.threads},
                {"cluster", kernel.cluster}, {"shared_bytes", kernel.shared_size},
                {"emit", options.emit}};
    if (binary) {
      report["registers"] = built.registers ? Json(*built.registers) : Json();
      report["spilled_bytes"] = built.spilled_bytes ? Json(*built.spilled_bytes) : Json();
    }
    report[options.output.empty() ? "text" : "output"] = options.output.empty() ? result : options.output;
    print_json(report);
  } else if (options.output.empty()) {
    print(result);
  }
}

}  // namespace bitlathe::cli
