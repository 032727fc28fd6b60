#include <unistd.h>

#include <cmath>
#include <iostream>

#include "cli/json.hpp"
#include "cli/measure.hpp"
#include "ops/matmul.hpp"
#include "support/environment.hpp"
#include "support/error.hpp"
#include "support/integers.hpp"
#include "types/dtype.hpp"

namespace bitlathe::cli {
namespace {

Device& best_device() {
  try {
    return device_named("cuda");
  } catch (const Error& error) {
    log(error.what());
    return device_named("cpu");
  }
}

std::vector<Shape> shapes_of(const std::vector<std::string>& given, bool on_gpu) {
  if (given.empty() && on_gpu)
    return {{4096, 4096}, {6144, 4096}, {28672, 4096}, {4096, 14336}, {8192, 8192}, {57344, 8192}, {8192, 28672}};
  if (given.empty()) return {{4096, 4096}, {14336, 4096}, {4096, 14336}};
  std::vector<Shape> shapes;
  for (const std::string& spelling : given) {
    const std::string word = normalized(spelling);
    const std::size_t cross = word.find('x');
    const auto rows = parse_integer(word.substr(0, cross));
    const auto columns = parse_integer(word.substr(cross + 1));
    if (cross == std::string::npos || !rows || !columns)
      throw value_error("--shape takes NxK, such as 4096x4096, not '{}'", spelling);
    shapes.push_back({*rows, *columns});
  }
  return shapes;
}

DType dtype_of(const std::string& given, bool on_gpu) {
  if (given.empty()) return on_gpu ? DType::float16 : DType::float32;
  const std::optional<DType> dtype = find_dtype(normalized(given));
  if (dtype != DType::float16 && dtype != DType::bfloat16 && dtype != DType::float32) {
    throw value_error("--dtype is '{}' but must be float16, bfloat16 or float32", given);
  }
  return dtype.value_or(DType::float32);
}

void show_progress(std::size_t done, std::size_t count) {
  constexpr std::size_t width = 30;
  if (isatty(STDERR_FILENO) == 0) return;
  const std::string bar = text("[{:<{}}] {}/{}", std::string(done * width / count, '#'), width, done, count);
  std::cerr << "\r\033[K" << (done < count ? bar : "") << std::flush;
}

void print_table(const Json& report) {
  print(text("{} ({}, {} processors): {} weights, {} x, activations {}\n\n", report.value("device", ""),
             report.value("target", ""), report.value("processors", 0), report.value("format", ""),
             report.value("dtype", ""), report.value("activations", "")));
  print(text("{:>6}{:>8}{:>8}{:>12}{:>9}{:>12}{:>10}\n", "M", "N", "K", "time us", "GB/s", "read us", "of read"));
  for (const Json& cell : report["results"]) {
    print(text("{:>6}{:>8}{:>8}{:>12.1f}{:>9.1f}{:>12.1f}{:>9.0f}%\n", cell.value("m", 0), cell.value("n", 0),
               cell.value("k", 0), cell.value("microseconds", 0.0), cell.value("gigabytes_per_second", 0.0),
               cell.value("read_microseconds", 0.0), 100 * cell.value("fraction_of_read", 0.0)));
  }
}

}  // namespace

void bench(const BenchOptions& options) {
  Device& device = options.device.empty() ? best_device() : device_named(options.device);
  const Device::Facts& facts = device.facts;
  if (facts.target.simulated)
    throw value_error("the simulator's speed says nothing of a GPU's; bench cpu or cuda, not {}", facts.name);
  const bool on_gpu = facts.target.family == Family::cuda;
  const DType dtype = dtype_of(options.dtype, on_gpu);
  const std::string usual = on_gpu ? "none" : "int8";
  const std::string activations = options.activations.empty() ? usual : normalized(options.activations);
  const std::optional<DType> rounding =
      activations == "none" ? std::nullopt : std::optional(activations_named(activations));
  const std::vector<Shape> shapes = shapes_of(options.shapes, on_gpu);
  const Shape usual_tokens = on_gpu ? Shape{1, 16} : Shape{1};

  Json report{{"device", facts.name},
              {"model", facts.model},
              {"target", facts.target.name},
              {"processors", facts.processors},
              {"format", format_named(options.format).name},
              {"group_size", options.group_size},
              {"dtype", name_of(dtype)},
              {"activations", activations}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    show_progress(i, shapes.size());
    const ColdWeights weights(device, shapes[i], options.format,
                              options.group_size != 0 ? std::optional(options.group_size) : std::nullopt);
    for (const std::int64_t tokens : options.tokens.empty() ? usual_tokens : options.tokens) {
      const auto [seconds, read_seconds] = weights.measure(tokens, dtype, rounding);
      report["results"].push_back({{"m", tokens},
                                   {"n", shapes[i][0]},
                                   {"k", shapes[i][1]},
                                   {"bytes", weights.size()},
                                   {"microseconds", seconds * 1e6},
                                   {"gigabytes_per_second", static_cast<double>(weights.size()) / seconds / 1e9},
                                   {"read_microseconds", read_seconds * 1e6},
                                   {"fraction_of_read", read_seconds / seconds}});
    }
  }
  show_progress(shapes.size(), shapes.size());
  options.json ? print_json(report) : print_table(report);
}

}  // namespace bitlathe::cli
