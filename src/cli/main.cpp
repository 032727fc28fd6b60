#include <CLI/CLI.hpp>
#include <iostream>

#include "base/support/cancellation.hpp"
#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "calibration/text.hpp"
#include "cli/commands.hpp"

namespace bitlathe::cli {
namespace {

void add_workload(CLI::App& command, WorkloadOptions& options) {
  command.add_option("--device", options.device, "cpu, cuda:N, hip:N, opencl:N or sycl [the best there is]");
  command.add_option("--format", options.format, "The weights' format")->capture_default_str();
  command.add_option("--group-size", options.group_size,
                     "Columns for each scale; 0 is a whole row [128, or the format's own]");
  command.add_option("--dtype", options.dtype, "The type of x [float16 on a GPU, else float32]");
  command.add_option("--shape", options.shapes, "NxK, such as 4096x4096 [layers of common models]")->delimiter(',');
}

// The package's entry point runs these itself, and hands all other commands to this program.
[[noreturn]] void refer_to_python(std::string_view command) {
  throw value_error("'{0}' is in the Python package, as text needs Python; run 'python -m bitlathe {0}'", command);
}

void add_python_command(CLI::App& app, const char* name, const char* description) {
  app.add_subcommand(name, description)->preparse_callback([name](std::size_t /*words*/) { refer_to_python(name); });
}

void add_quantize_options(CLI::App& command, QuantizeOptions& options) {
  command.add_option("source", options.source, "A model's folder or name on the hub, or a safetensors or GGUF file")
      ->required();
  command.add_option("-o,--output,output", options.output, "A folder, a .safetensors file, or from GGUF a .gguf file")
      ->required();
  CLI::Option* bits =
      command.add_option("--bits", options.bits, "The mean for a weight, with its scales; widths are mixed [4.5]");
  command.add_option("--format", options.format, "One format for all layers, such as int4; for GGUF, such as Q4_K")
      ->excludes(bits);
  command
      .add_option("--group-size", options.group_size,
                  "Its columns for each scale; 0 is a whole row [128, or the format's own]")
      ->excludes(bits);
  command.add_option_function<std::string>(
      "--calibration", [](const std::string& /*file*/) { refer_to_python("quantize --calibration"); },
      "A text file to calibrate on [the model writes its own]");
  CLI::Option* ids =
      command.add_option("--calibration-ids", options.calibration_ids, "The same, as a file of token ids");
  CLI::Option* tokens = command
                            .add_option("--calibration-tokens", options.calibration_tokens,
                                        "How many to calibrate on [16384 on a CPU, 65536 on a GPU]")
                            ->check(CLI::Range(calibration::fewest_tokens, calibration::most_tokens));
  command.add_flag("!--no-calibration", options.calibrates, "Use no text, which is quicker and less exact")
      ->excludes(ids, tokens);
  command.add_flag("!--no-search", options.search, "Only scale each group to its extremes, in one format [int4]")
      ->excludes(bits, ids, tokens);
  command.add_option("--device", options.device, "cpu, cuda:N or hip:N [the best there is]");
  command.add_option("--only", options.only, "Modules to quantize, such as '*.mlp.*'")->allow_extra_args(false);
  command.add_option("--skip", options.skip, "Modules to leave in floats")->allow_extra_args(false);
  add_ignore(command, options.ignore);
  add_force(command, options.force);
}

// CLI11 takes a leading zero for octal, and a shell leaves the tilde in --output=~/x.
void read_as_typed(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const bool is_integer = option->get_type_name().starts_with("INT") || option->get_type_name().starts_with("UINT");
    option->transform([is_integer](std::string word) {
      const std::size_t first = word.find_first_not_of("+- ");
      while (is_integer && first < word.size() && word[first] == '0' && std::isdigit(word[first + 1]) != 0)
        word.erase(first, 1);
      return with_home(word);
    });
  }
  for (CLI::App* inner : command.get_subcommands({})) read_as_typed(*inner);
}

int run(int argc, char** argv) {
  CLI::App app("Multiplies by weights of any low-bit format as fast as the hardware can read them.", "bitlathe");
  app.set_version_flag("--version", BITLATHE_VERSION);
  app.require_subcommand(0, 1);
  const auto command = [&](const char* name, const char* description, auto& options, auto action) {
    CLI::App* added = app.add_subcommand(name, description);
    added->add_flag("--json", options.json, "Print JSON for programs");
    return added->callback([&options, action] { action(options); });
  };

  add_python_command(app, "chat", "Chat with a language model");
  add_python_command(app, "generate", "Answer a prompt with a language model");
  add_python_command(app, "serve", "Serve a language model through OpenAI's API, with a chat page");
  add_python_command(app, "eval", "Measure a language model's perplexity, and its distance from a reference");

  InfoOptions for_info;
  command("info", "Show the devices that are here, and what is missing", for_info, info);

  BenchOptions for_bench;
  CLI::App* added = command("bench", "Time a language model, or matmuls, beside the read limit", for_bench, bench);
  added->add_option_function<std::string>(
      "MODEL", [](const std::string& /*model*/) { refer_to_python("bench MODEL"); },
      "A language model to time in place of matmuls; 'bitlathe bench MODEL --help' has its options");
  add_workload(*added, for_bench.workload);
  added->add_option("--activations", for_bench.activations, "int8, e4m3, int4 or none [int8 for integers on the CPU]");
  added->add_option("-m,--tokens", for_bench.tokens, "Rows of x [1, and 16 on a GPU]")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 20));

  QuantizeOptions for_quantize;
  add_quantize_options(*command("quantize", "Quantize a model, with calibration", for_quantize, quantize),
                       for_quantize);

  InspectOptions for_inspect;
  added = command("inspect", "Check a checkpoint, and list its tensors", for_inspect, inspect);
  added->add_option("path", for_inspect.path, "A model's folder, or a safetensors or GGUF file")->required();
  add_ignore(*added, for_inspect.ignore);

  TuneOptions for_tune;
  added = command("tune", "Measure the likeliest plans on a GPU, and store the best", for_tune, tune);
  add_workload(*added, for_tune.workload);
  added->add_option("--max-m", for_tune.max_m, "The most rows of x to tune for")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  added->add_option("--candidates", for_tune.candidates, "How many plans to try for each power of two of M")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  added->add_option("-o,--output", for_tune.output,
                    "The table to add to [tuning.txt in the cache folder, which is the one in use]");

  CompileOptions for_compile;
  added = command("compile", "Compile a kernel file; no device is needed", for_compile, compile);
  added->add_option("file", for_compile.file, "A file in the tile language")->required();
  added->add_option("--target", for_compile.target, "Such as cuda:sm_90 or cpu:avx2")->required();
  added->add_option("--emit", for_compile.emit, "What to write")
      ->transform(CLI::IsMember({"ir", "source", "binary", "spirv"}, CLI::ignore_case))
      ->capture_default_str();
  added->add_option("-o,--output", for_compile.output, "Where to write it [standard output]");
  added->add_option("--kernel", for_compile.kernel, "Which kernel, if the file has several");
  added->add_option("-D,--define", for_compile.constants, "A constant, such as BM=128 or x.dtype=float16")
      ->allow_extra_args(false);
  added->add_flag("--native-only", for_compile.native_only, "Fail if an instruction falls back to its portable body");
  added->add_flag("--strip", for_compile.strip, "Leave names out of a SPIR-V binary");
  add_force(*added, for_compile.force);

  RunOptions for_run;
  added = command("run", "Compile an ONNX model, run it and time it", for_run, run_model);
  added->add_option("model", for_run.model, "An .onnx file")->required();
  added->add_option("--device", for_run.device, "cpu, cuda:N, hip:N, opencl:N, sycl or sim:sm_90")
      ->capture_default_str();
  added->add_option("--weights", for_run.weights, "A format to round constant matrices to, such as int4");
  added->add_option("--dtype", for_run.dtype, "What float32 is stored and multiplied as")->capture_default_str();
  CLI::Option* inputs = added->add_option("--inputs", for_run.inputs, "A safetensors file of them [made-up ones]");
  added->add_option("--dim", for_run.extents, "An open dimension of made-up inputs, such as batch=8 [1]")
      ->allow_extra_args(false)
      ->excludes(inputs);
  added->add_option("-o,--output", for_run.output, "A safetensors file for the outputs");
  added->add_option("--runs", for_run.runs, "How many to time")->check(CLI::Range(1, 1 << 20))->capture_default_str();
  added->add_flag("--explain", for_run.explain, "Draw the kernels with their fusions, layouts and conversions");
  added->add_flag("--profile", for_run.profile, "Time each kernel");
  add_force(*added, for_run.force);

  add_bundle_command(app);
  read_as_typed(app);

  CLI11_PARSE(app, argc, argv);
  if (app.get_subcommands().empty()) print(app.help());
  return 0;
}

}  // namespace

void add_force(CLI::App& command, bool& force) {
  command.add_flag("--force", force, "Replace a file that is no earlier output of this kind");
}

void add_ignore(CLI::App& command, std::vector<std::string>& patterns) {
  command.add_option("--ignore", patterns, "A setting or side tensor that is not understood, and changes nothing")
      ->allow_extra_args(false);
}

void print(std::string_view bytes) {
  if (!(std::cout << bytes << std::flush)) throw system_error("cannot write to standard output");
}

}  // namespace bitlathe::cli

int main(int argc, char** argv) try { return bitlathe::cli::run(argc, argv); } catch (const std::exception& error) {
  std::cerr << "bitlathe: " << error.what() << '\n';
  return 1;
} catch (const bitlathe::Cancelled&) {  // without a handler nothing is unwound, and so no draft removed
  return 1;
}
