// Run by the build: writes the library's CPU kernels as C++, one file for each instruction set, and their index.
#include <iostream>

#include "codegen/codegen.hpp"
#include "ops/requests.hpp"
#include "support/files.hpp"
#include "support/text.hpp"

namespace bitlathe {
namespace {

// A file that has not changed keeps its date, so it is not compiled again.
void update(const std::filesystem::path& path, const std::string& content) {
  if (!exists(path) || read_file(path, 1 << 30) != content) write_file_atomically(path, content);
}

void generate(const std::filesystem::path& folder, std::span<char*> levels) {
  std::string declarations;
  std::string entries;
  for (const std::string_view level : levels) {
    const Target& target = target_named(text("cpu:{}", level));
    std::string source;
    int count = 0;
    for (const Request& request : cpu_requests(target)) {
      const std::string symbol = text("bitlathe_{}_{}_{}", level, request.name, count++);
      source += text("// {}\n{}\n", request.key(), codegen::cpu_source(request.lowered(target), symbol));
      declarations += text("extern \"C\" Entry {};\n", symbol);
      entries += text("      {{\"{}\", \"{}\", {}}},\n", target.name, request.key(), symbol);
    }
    update(folder / text("{}.cpp", level), source);
    update(folder / text("{}.flags", level), join(target.flags, " ") + "\n");
  }
  update(folder / "index.cpp",
         text("#include \"runtime/cpu/cpu.hpp\"\n\nnamespace bitlathe::cpu {{\n{}\nstd::span<const Precompiled> "
              "precompiled_kernels() {{\n"
              "  static constexpr Precompiled kernels[] = {{\n{}  }};\n  return kernels;\n}}\n}}\n",
              declarations, entries));
}

}  // namespace
}  // namespace bitlathe

int main(int argc, char** argv) try {
  bitlathe::generate(argv[1], std::span(argv + 2, argc - 2));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
