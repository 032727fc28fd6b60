#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "cli/json.hpp"
#include "cli/measure.hpp"
#include "cli/workload.hpp"
#include "ops/matmul/matmul.hpp"

namespace bitlathe::cli {
namespace {

void print_timings(const Json& report) {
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
  const auto [device, on_gpu, format, group_size, dtype, shapes] = Workload(options.workload);
  const Device::Facts& facts = device->facts;
  const std::string usual = on_gpu || format_named(format).kind != Format::Kind::integer ? "none" : "int8";
  const std::string activations = options.activations.empty() ? usual : normalized(options.activations);
  const std::optional<Activations> rounding =
      activations == "none" ? std::nullopt : std::optional(activations_named(activations));
  const Shape usual_tokens = on_gpu ? Shape{1, 16} : Shape{1};

  Json report{{"device", facts.name},           {"model", facts.model}, {"target", facts.target.name},
              {"processors", facts.processors}, {"format", format},     {"dtype", name_of(dtype)},
              {"activations", activations}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    show_progress(i, shapes.size());
    const ColdWeights weights(*device, shapes[i], format, group_size);
    for (const std::int64_t tokens : options.tokens.empty() ? usual_tokens : options.tokens) {
      const auto [seconds, read_seconds] = weights.measure(tokens, dtype, rounding);
      report["results"].push_back({{"m", tokens},
                                   {"n", shapes[i][0]},
                                   {"k", shapes[i][1]},
                                   {"group_size", weights.first().scheme.group_size},
                                   {"bytes", weights.size()},
                                   {"microseconds", seconds * 1e6},
                                   {"gigabytes_per_second", static_cast<double>(weights.size()) / seconds / 1e9},
                                   {"read_microseconds", read_seconds * 1e6},
                                   {"fraction_of_read", read_seconds / seconds}});
    }
  }
  show_progress(shapes.size(), shapes.size());
  options.json ? print_json(report) : print_timings(report);
}

}  // namespace bitlathe::cli
