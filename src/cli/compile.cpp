#include <unistd.h>

#include <iostream>

#include "cli/json.hpp"
#include "codegen/codegen.hpp"
#include "ir/print.hpp"
#include "lang/imports.hpp"
#include "runtime/binary.hpp"
#include "runtime/opencl/opencl.hpp"
#include "runtime/request.hpp"
#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe::cli {

lang::Constants constants_of(const std::vector<std::string>& definitions) {
  lang::Constants constants;
  for (const std::string& definition : definitions) {
    const std::size_t sign = definition.find('=');
    if (sign == std::string::npos) throw value_error("-D takes NAME=VALUE, not '{}'", definition);
    constants[definition.substr(0, sign)] = lang::parse_constant(definition.substr(sign + 1));
  }
  return constants;
}

void compile(const CompileOptions& options) {
  const bool spirv = options.emit == "spirv";
  const bool binary = spirv || options.emit == "binary";
  if (binary && options.output.empty() && (options.json || isatty(STDOUT_FILENO) != 0))
    throw value_error("a binary needs a file to go to; name one with -o");
  const Target& target = target_named(options.target);
  if (spirv && target.family != Family::opencl)
    throw value_error("--emit spirv goes with the targets opencl, spirv, intel:dg2 and intel:pvc");
  if (options.strip && !spirv && !(binary && target.has("spirv")))
    throw value_error("--strip goes with --emit spirv, or with --target spirv --emit binary");
  const Request request{"", options.kernel, constants_of(options.constants), lang::read_program(options.file)};
  for (const auto& file : request.program) {
    if (std::error_code ignored; std::filesystem::equivalent(file->name, options.output, ignored))
      throw value_error("-o names the kernel file '{}' itself", file->name);
  }
  const ir::Kernel kernel = request.lowered(target);
  std::vector<std::string> native;
  std::vector<std::string> portable;
  for (const auto& [name, is_native] : kernel.ran_native) (is_native ? native : portable).push_back(name);
  if (options.native_only && !portable.empty())
    throw value_error("on {} there is no native form of {}", target.name, join(portable, ", "));
  const auto readable = [&] { return options.emit == "ir" ? ir::print(kernel) : codegen::source(kernel, target); };
  const Binary built = spirv    ? Binary{opencl::compile_spirv(readable())}
                       : binary ? binary_of(kernel, target)
                                : Binary{};
  const std::string result = !binary ? readable() : options.strip ? opencl::stripped(built.code) : built.code;
  if (!options.output.empty()) write_file_atomically(options.output, result);
  if (options.json) {
    Json report{{"kernel", kernel.name},     {"symbol", codegen::symbol_of(kernel)},
                {"target", target.name},     {"threads", kernel.threads},
                {"cluster", kernel.cluster}, {"shared_bytes", kernel.shared_size},
                {"emit", options.emit},      {"native", native},
                {"portable", portable}};
    if (binary) {
      report["registers"] = built.registers ? Json(*built.registers) : Json();
      report["spilled_bytes"] = built.spilled_bytes ? Json(*built.spilled_bytes) : Json();
    }
    report[options.output.empty() ? "text" : "output"] = options.output.empty() ? result : options.output;
    print_json(report);
    return;
  }
  if (options.output.empty()) print(result);
  if (!native.empty()) std::cerr << "native: " << join(native, ", ") << "\n";
  if (!portable.empty()) std::cerr << "portable: " << join(portable, ", ") << "\n";
}

}  // namespace bitlathe::cli
