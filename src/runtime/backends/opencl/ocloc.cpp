#include "base/support/compiler.hpp"
#include "base/support/environment.hpp"
#include "base/support/files.hpp"
#include "base/support/text.hpp"
#include "runtime/backends/opencl/opencl.hpp"

namespace bitlathe::opencl {

std::string compile_for_intel(const std::string& source, const std::string& card) {
  constexpr Compiler ocloc{"BITLATHE_OCLOC", "ocloc", "a binary for Intel's GPUs needs its offline compiler",
                           "an ocloc"};
  constexpr std::size_t largest_binary = 256 << 20;
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path() / "kernel.cl";
  write_file_atomically(file, source);
  log(ocloc.run({"compile", "-file", file, "-device", card, "-out_dir", folder.path(), "-output", "binary",
                 "-output_no_suffix", "-options", "-w -cl-fp32-correctly-rounded-divide-sqrt"}));
  const std::filesystem::path newer = folder.path() / "binary.bin";
  return read_file(std::filesystem::exists(newer) ? newer : folder.path() / "binary", largest_binary);
}

}  // namespace bitlathe::opencl
