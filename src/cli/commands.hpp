#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe::cli {

struct InfoOptions {
  bool json = false;
};
void info(const InfoOptions& options);

struct BenchOptions {
  std::string device;  // empty: the best that there is
  std::string format = "int4";
  std::int64_t group_size = 128;
  std::string dtype;        // empty: the device's usual one
  std::string activations;  // likewise
  std::vector<std::int64_t> tokens;
  std::vector<std::string> shapes;
  bool json = false;
};
void bench(const BenchOptions& options);

struct CompileOptions {
  std::string file;
  std::string kernel;
  std::string target;
  std::string emit = "source";
  std::string output;
  std::vector<std::string> constants;
  bool json = false;
};
void compile(const CompileOptions& options);

// To standard output. Throws if that fails.
void print(std::string_view bytes);

}  // namespace bitlathe::cli
