#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/lang/lang.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace bitlathe::cli {

struct InfoOptions {
  bool json = false;
};
void info(const InfoOptions& options);

struct WorkloadOptions {
  std::string device;  // empty: the best that there is
  std::string format = "int4";
  std::optional<std::int64_t> group_size;
  std::string dtype;  // empty: the device's usual one
  std::vector<std::string> shapes;
};

struct BenchOptions {
  WorkloadOptions workload;
  std::string activations;  // empty: the device's usual ones
  std::vector<std::int64_t> tokens;
  bool json = false;
};
void bench(const BenchOptions& options);

struct TuneOptions {
  WorkloadOptions workload;
  std::int64_t max_m = 4096;
  std::size_t candidates = 16;
  std::string output;
  bool json = false;
};
void tune(const TuneOptions& options);

struct QuantizeOptions {
  std::string source;
  std::string output;
  std::optional<double> bits;
  std::optional<std::string> format;
  std::optional<std::int64_t> group_size;
  std::string calibration_ids;  // a file
  std::optional<std::int64_t> calibration_tokens;
  std::string device;             // empty: the best that there is
  std::vector<std::string> only;  // patterns of module names
  std::vector<std::string> skip;
  std::vector<std::string> ignore;
  bool calibrates = true;
  bool search = true;
  bool force = false;
  bool json = false;

  [[nodiscard]] bool has_one_format() const { return format || group_size || !search; }
};
void quantize(const QuantizeOptions& options);

struct InspectOptions {
  std::string path;
  std::vector<std::string> ignore;
  bool json = false;
};
void inspect(const InspectOptions& options);

// From the NAME=VALUE of each -D.
lang::Constants constants_of(const std::vector<std::string>& definitions);

struct CompileOptions {
  std::string file;
  std::string kernel;
  std::string target;
  std::string emit = "source";
  std::string output;
  std::vector<std::string> constants;
  bool native_only = false;
  bool strip = false;
  bool force = false;
  bool json = false;
};
void compile(const CompileOptions& options);

struct RunOptions {
  std::string model;
  std::string device = "cpu";
  std::optional<std::string> weights;
  std::string dtype = "float32";
  std::vector<std::string> extents;
  std::string inputs;
  std::string output;
  int runs = 10;
  bool explain = false;
  bool profile = false;
  bool force = false;
  bool json = false;
};
void run_model(const RunOptions& options);

// The options that several commands have.
void add_force(CLI::App& command, bool& force);
void add_ignore(CLI::App& command, std::vector<std::string>& patterns);

// `bundle` has subcommands of its own.
void add_bundle_command(CLI::App& app);

// To standard output. Throws if that fails.
void print(std::string_view bytes);

}  // namespace bitlathe::cli
