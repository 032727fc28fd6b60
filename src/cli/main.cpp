#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/commands.hpp"
#include "support/error.hpp"

namespace bitlathe::cli {
namespace {

int run(int argc, char** argv) {
  CLI::App app("Multiplies by weights of any low-bit format as fast as the hardware can read them.", "bitlathe");
  app.set_version_flag("--version", BITLATHE_VERSION);
  app.require_subcommand(0, 1);
  const auto command = [&](const char* name, const char* description, auto& options, auto action) {
    CLI::App* added = app.add_subcommand(name, description);
    added->add_flag("--json", options.json, "Print JSON for programs");
    return added->callback([&options, action] { action(options); });
  };

  InfoOptions for_info;
  command("info", "Show the devices that are here, and what is missing", for_info, info);

  BenchOptions for_bench;
  CLI::App* added = command("bench", "Time matmuls beside a kernel that only reads the same bytes", for_bench, bench);
  added->add_option("--device", for_bench.device, "cpu or cuda:N [the best there is]");
  added->add_option("--format", for_bench.format, "The weights' format")->capture_default_str();
  added->add_option("--group-size", for_bench.group_size, "Columns for each scale; 0 is a whole row")
      ->capture_default_str();
  added->add_option("--dtype", for_bench.dtype, "The type of x [float16 on a GPU, else float32]");
  added->add_option("--activations", for_bench.activations, "int8 or none [none on a GPU, else int8]");
  added->add_option("-m,--tokens", for_bench.tokens, "Rows of x [1, and 16 on a GPU]")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 20));
  added->add_option("--shape", for_bench.shapes, "NxK, such as 4096x4096 [layers of common models]")->delimiter(',');

  CompileOptions for_compile;
  added = command("compile", "Compile a kernel file; no device is needed", for_compile, compile);
  added->add_option("file", for_compile.file, "A file in the tile language")->required();
  added->add_option("--target", for_compile.target, "Such as cuda:sm_90 or cpu:avx2")->required();
  added->add_option("--emit", for_compile.emit, "What to write")
      ->transform(CLI::IsMember({"ir", "source", "binary"}, CLI::ignore_case))
      ->capture_default_str();
  added->add_option("-o,--output", for_compile.output, "Where to write it [standard output]");
  added->add_option("--kernel", for_compile.kernel, "Which kernel, if the file has several");
  added->add_option("-D,--define", for_compile.constants, "A constant, such as BM=128 or x.dtype=float16")
      ->allow_extra_args(false);

  CLI11_PARSE(app, argc, argv);
  if (app.get_subcommands().empty()) print(app.help());
  return 0;
}

}  // namespace

void print(std::string_view bytes) {
  if (!(std::cout << bytes << std::flush)) throw system_error("cannot write to standard output");
}

}  // namespace bitlathe::cli

int main(int argc, char** argv) try { return bitlathe::cli::run(argc, argv); } catch (const std::exception& error) {
  std::cerr << "bitlathe: " << error.what() << '\n';
  return 1;
}
