// Users' own kernels go through the C++ compiler that CXX names. The library's need none.
#include "base/support/compiler.hpp"
#include "base/support/text.hpp"
#include "runtime/backends/cpu/cpu.hpp"
#include "runtime/cache.hpp"

namespace bitlathe::cpu {
namespace {

constexpr Compiler cxx{"CXX", "c++", "a new kernel needs a C++ compiler to run on the CPU", "GCC or Clang"};

}  // namespace

std::string compile(const std::string& source, const Target& target) {
  std::vector<std::string> options{"-std=c++17",
                                   "-O2",
                                   "-ftree-vectorize",
                                   "-fpeel-loops",  // so that a strip's tiles become registers
                                   "-fno-math-errno",
                                   "-fno-trapping-math",
                                   "-ffp-contract=off",
                                   "-fwrapv",
                                   "-fno-strict-aliasing",
                                   "-w",
                                   "-fPIC",
                                   "-shared"};
  options.insert(options.end(), target.flags.begin(), target.flags.end());
  return cached(text("{}\n{}\n{}", cxx.run({"-v"}), join(options, " "), source),
                [&] { return cxx.compile("kernel.cpp", source, options); });
}

}  // namespace bitlathe::cpu
