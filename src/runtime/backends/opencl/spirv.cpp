#include <algorithm>
#include <array>
#include <cstring>

#include "base/support/compiler.hpp"
#include "base/support/text.hpp"
#include "runtime/backends/opencl/opencl.hpp"
#include "runtime/cache.hpp"

namespace bitlathe::opencl {
namespace {

constexpr Compiler clang{"BITLATHE_CLANG", "clang-15 -Xclang -no-opaque-pointers", "SPIR-V needs Clang",
                         "one that suits the translator"};
constexpr Compiler translator{"BITLATHE_LLVM_SPIRV", "llvm-spirv-15", "SPIR-V needs Khronos's translator",
                              "an llvm-spirv"};

}  // namespace

// Clang 22 needs no translator, but its modules gave wrong numbers. The driver optimizes, so Clang does not.
std::string compile_spirv(const std::string& source) {
  const std::vector<std::string> options{"-c",      "--target=spir64",      "-emit-llvm", "-cl-std=CL1.2",
                                         "-Xclang", "-disable-llvm-passes", "-w"};
  const std::vector<std::string> extensions{"--spirv-ext=+SPV_INTEL_inline_assembly,+SPV_INTEL_subgroups"};
  static const std::string versions = clang.run({"--version"}) + translator.run({"--version"});
  return cached(text("{}\n{} {}\n{}", versions, join(options, " "), extensions[0], source), [&] {
    return translator.compile("kernel.bc", clang.compile("kernel.cl", source, options), extensions);
  });
}

// After a header of five words, each instruction starts with its opcode and its length in words, as 16 bits each.
std::string stripped(const std::string& module) {
  // OpSourceContinued, OpSource, OpSourceExtension, OpName, OpMemberName, OpLine, OpNoLine and OpModuleProcessed
  constexpr std::array<std::uint16_t, 8> notes{2, 3, 4, 5, 6, 8, 317, 330};
  std::string result = module.substr(0, 20);
  for (std::size_t at = result.size(); at + 4 <= module.size();) {
    std::array<std::uint16_t, 2> head{};
    std::memcpy(head.data(), &module[at], sizeof head);
    const std::size_t size = 4 * std::max<std::size_t>(head[1], 1);
    if (std::ranges::count(notes, head[0]) == 0) result.append(module, at, size);
    at += size;
  }
  return result;
}

}  // namespace bitlathe::opencl
