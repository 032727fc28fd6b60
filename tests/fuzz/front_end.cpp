// For libFuzzer: an input is a kernel file, whose first line may be "# KERNEL NAME=VALUE ...". It is compiled for one
// target, which its length picks. That may fail, but only cleanly.
#include <array>
#include <cstdint>
#include <sstream>
#include <string_view>

#include "compiler/codegen/codegen.hpp"
#include "compiler/lang/lang.hpp"
#include "compiler/passes/passes.hpp"

namespace bitlathe {
namespace {

void compile_input(std::string_view input) {
  constexpr std::array targets{"cuda:sm_90", "cuda:sm_80", "cpu:avx2", "cpu:amx"};
  const Target& target = target_named(targets.at(input.size() % targets.size()));
  std::istringstream header{std::string(input.starts_with("# ") ? input.substr(2, input.find('\n') - 2) : "")};
  std::string name;
  header >> name;
  lang::Constants constants;
  for (std::string key, value; std::getline(header >> std::ws, key, '=') >> value;)
    constants[key] = lang::parse_constant(value);
  try {
    ir::Kernel kernel = lang::elaborate({make_source("input.py", input)}, name, constants, target);
    passes::lower(kernel, target);
    codegen::source(kernel, target);
  } catch (const Error&) {
    return;
  }
}

}  // namespace
}  // namespace bitlathe

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  bitlathe::compile_input({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
