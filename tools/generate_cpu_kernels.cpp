// Run by the build: writes the library's CPU kernels as C++, in several files for each instruction set, and their
// index.
//   generate_cpu_kernels FOLDER FILES_FOR_EACH LEVEL...
#include <iostream>

#include "base/support/files.hpp"
#include "base/support/hash.hpp"
#include "base/support/text.hpp"
#include "compiler/codegen/codegen.hpp"
#include "ops/requests.hpp"

namespace bitlathe {
namespace {

// A file that has not changed keeps its date, so it is not compiled again.
void update(const std::filesystem::path& path, const std::string& content) {
  if (!exists(path) || read_file(path, 1 << 30) != content) write_file_atomically(path, content);
}

// The file that holds a kernel depends on that kernel alone, so a change leaves the other files to the compiler's
// cache. The matmuls are most of the code, and are spread over all files but the first.
std::size_t part_of(const Request& request, std::size_t parts) {
  if (request.name != "gemv" && request.name != "gemm") return 0;
  return 1 + std::stoul(hash(request.key()).substr(0, 8), nullptr, 16) % (parts - 1);
}

void generate(const std::filesystem::path& folder, std::size_t parts, std::span<char*> levels) {
  std::string declarations;
  std::string entries;
  for (const std::string_view level : levels) {
    const Target& target = target_named(text("cpu:{}", level));
    std::vector<std::string> sources(parts);
    for (const Request& request : cpu_requests(target)) {
      const std::string symbol = text("bitlathe_{}_{}_{}", level, request.name, hash(request.key()).substr(0, 12));
      sources[part_of(request, parts)] +=
          text("// {}\n{}\n", request.key(), codegen::cpu_source(request.lowered(target), symbol));
      declarations += text("extern \"C\" Entry {};\n", symbol);
      entries += text("      {{\"{}\", \"{}\", {}}},\n", target.name, request.key(), symbol);
    }
    for (std::size_t part = 0; part < parts; ++part) update(folder / text("{}_{}.cpp", level, part + 1), sources[part]);
    update(folder / text("{}.flags", level), join(target.flags, " ") + "\n");
  }
  update(
      folder / "index.cpp",
      text("#include \"runtime/backends/cpu/cpu.hpp\"\n\nnamespace bitlathe::cpu {{\n{}\nstd::span<const Precompiled> "
           "precompiled_kernels() {{\n"
           "  static constexpr Precompiled kernels[] = {{\n{}  }};\n  return kernels;\n}}\n}}\n",
           declarations, entries));
}

}  // namespace
}  // namespace bitlathe

int main(int argc, char** argv) try {
  bitlathe::generate(argv[1], std::stoul(argv[2]), std::span(argv + 3, argc - 3));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
